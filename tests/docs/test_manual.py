"""The README and docs/ cannot drift from the product.

A page's fenced blocks are taken in order, in one empty folder:

- `python` is executed, and `sh` has its `crlflow` commands run, without Prefect.
- `text` must be in what the block before it printed. A line "..." stands for any others.
- `toml` must be valid settings.
- `parse-only` after the language marks what is too slow, or needs a server, a cluster or the reader's files.
  Its commands are parsed and their settings validated, as are whole commands within a sentence or a table.
  Its Python must compile, and call what it imports with the right arguments.
"""

import ast
import inspect
import re
import shlex
import sys
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
from typer.main import get_command

import crlflow
from crlflow.cli.commands import COMMANDS, application, main
from crlflow.settings.job import Settings
from crlflow.settings.loading import load

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FENCE = re.compile(r"^```(\w*)(.*)\n((?s:.*?))^```$", re.MULTILINE)
DECIMAL = re.compile(r"-?\d+\.(\d+)")
# As in `crlflow run INPUT`, which is no command to type.
PLACEHOLDER = re.compile(r"\b(INPUT|DIR|KIND|NAME|FILE)\b")


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def commands(script):
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["crlflow"]]


def command_named(name):
    return get_command(application([name])).commands[name]


def parse(words):
    """Take a command as far as its validated settings."""
    name, *arguments = words
    given = command_named(name).make_context(name, arguments).params
    settings = {key: value for key, value in given.items() if key in Settings.model_fields and value != ()}
    load(Settings, settings | {"inputs": "screen.h5ad"})


def check_calls(source):
    tree, names = ast.parse(source), {}
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "imports", "exec"), names)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names:
            inspect.signature(names[node.func.id]).bind(*node.args, **{k.arg: k for k in node.keywords})


def agrees(quoted, printed):
    """Whether a printed line starts with the quoted words. A last decimal may differ between machines."""

    def same(word, other):
        if (figure := DECIMAL.fullmatch(word)) and DECIMAL.fullmatch(other):
            return abs(float(word) - float(other)) < 1.5 * 10 ** -len(figure[1])
        return word == other

    words, others = quoted.split(), printed.split()
    return len(words) <= len(others) and all(map(same, words, others))


def check_output(quoted, printed):
    remaining = iter(printed.splitlines())
    for line in quoted.splitlines():
        if line != "...":
            assert any(agrees(line, other) for other in remaining), f"{line}\nis not in\n{printed}"


@pytest.fixture
def follow(tmp_path, cache, monkeypatch, capsys):
    """Do what a page says, and return the names that its Python defines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    analyse, quick = crlflow.analyse, {"cache": cache, "no_track": True, "no_umap": True, "workers": 1}
    monkeypatch.setitem(vars(crlflow), "analyse", lambda *given, **named: analyse(*given, **named | quick))
    added = {
        "run": ["--cache", str(cache), "--no-track", "--no-umap", "--workers", "1"],
        "cache": ["--cache", str(tmp_path / "cache")],
    }

    def run(words):
        monkeypatch.setattr(sys, "argv", ["crlflow", *words, *added.get(words[0], [])])
        with pytest.raises(SystemExit) as stop:
            main()
        assert not stop.value.code, f"{words}: {capsys.readouterr().err}"

    def follow(page):
        names, printed = {}, ""
        for language, mark, body in FENCE.findall(page.read_text(encoding="utf-8")):
            match language, mark.strip():
                case "python", "":
                    exec(compile(body, page.name, "exec"), names)
                case "python", "parse-only":
                    check_calls(body)
                case "sh", "":
                    for words in commands(body):
                        run(words)
                case "sh", "parse-only":
                    for words in commands(body):
                        parse(words)
                        if words[0] == "simulate":  # Only the simulator knows its options.
                            run([*words, "--set", "samples=50"])
                case "toml", "":
                    Path("settings.toml").write_text(body)
                    load(Settings, {"inputs": "screen.h5ad"}, "settings.toml")
                case "text", "":
                    check_output(body, printed)
                case _:
                    assert not mark and not commands(body), f"No rule covers ```{language}{mark}"
            printed = capsys.readouterr().out
        return names

    return follow


@pytest.mark.parametrize("name", [name for name in PAGES if name != "example.md"])
def test_the_examples_run(follow, name):
    follow(PAGES[name])


def test_the_worked_example_finds_what_it_says(follow, shared):
    Path("papalexi2021.h5ad").symlink_to(shared / "papalexi2021.h5ad")
    result = follow(PAGES["example.md"])["result"]

    # What its sentences say beyond its quoted output.
    assert set(result.edges["evidence"]) == {"means"} and result.evaluation.empty
    assert not {"CD274", "IRF1"} & set(result.programs["gene"])
    assert result.network.set_index(["source", "target"])["weight"]["STAT1", "JAK2"] > 0
    means = (
        result.predict(["STAT1", "JAK2+STAT1", "ATF2+STAT1"], cells=0).X - result.predict("ATF2", cells=0).X
    )
    np.testing.assert_allclose(np.linalg.norm(means, axis=1), np.linalg.norm(means[0]), rtol=0.1)
    reasons = result.pairs.set_index("combination")["reason"][:10]
    assert "independent" in reasons["IRF1+SMAD4"] and "masks" in reasons["JAK2+STAT1"]


def test_commands_within_sentences_and_tables_parse():
    quoted = {text for page in PAGES.values() for text in re.findall(r"`(crlflow [^`]+)`", prose(page))}
    whole = [shlex.split(text)[1:] for text in quoted if not PLACEHOLDER.search(text)]
    assert ["run", "screen.h5mu"] in whole
    for name, *arguments in whole:
        assert name in COMMANDS or name.startswith("--")
        if arguments:
            parse([name, *arguments])


def test_the_manual_names_every_flag_and_no_other():
    groups = [command_named(name) for name in COMMANDS]
    every = [*groups, *(inner for group in groups for inner in getattr(group, "commands", {}).values())]
    flags = {flag for command in every for each in command.params for flag in each.opts if flag[:2] == "--"}
    assert not flags - set(re.findall(r"--[a-z-]+", "".join(page.read_text() for page in PAGES.values())))
    quoted = {flag for page in PAGES.values() for flag in re.findall(r"`(--[a-z-]+)", prose(page))}
    assert quoted <= {*flags, "--help", "--version"}


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("name", PAGES)
def test_the_code_that_a_page_names_exists(name):
    home = ROOT / "crl_core" if name == "crl_core.md" else ROOT
    rooms = r"\w+[/.]" if name == "crl_core.md" else "(?:crl_core|data|tasks|flows|deploy|tests)/"
    for path, named in re.findall(rf"`({rooms}[\w/.]*):?([\w.]*)`", prose(PAGES[name])):
        assert (home / path).exists(), path
        if named:
            resolve_name(f"crl_core.{path.removesuffix('.py').replace('/', '.')}:{named}")


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\(docs/(\w+\.md)\)", prose(PAGES["README.md"]))
    assert {*linked, "README.md"} == set(PAGES)


def test_a_quoted_figure_that_has_drifted_is_noticed():
    check_output("A 0.76\n...\nB 3", "first\nA   0.77  more\nother\nB 3")
    for printed in ("A 0.78\nB 3", "A 0.76\nB 4", "B 3\nA 0.76"):
        with pytest.raises(AssertionError):
            check_output("A 0.76\nB 3", printed)
