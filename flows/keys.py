"""Cache keys, computed from the text of the source without importing it."""

import ast
import json
import re
from collections.abc import Mapping
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any

import xxhash

from crlflow.data.cache.store import FORMAT_VERSION

NUMERICAL_LIBRARIES = ("anndata", "numba", "numpy", "pandas", "scipy", "torch", "zarr", "zuko")
# Longest first: in a checkout these are four separate folders.
PACKAGES = ("crlflow.tasks", "crlflow.data", "crlflow", "crl_core")
# Matching the text is ten times quicker than parsing it, which a cached run would notice.
FROM_IMPORT = re.compile(r"^ *from (crl[\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
# Registries name what they load lazily, as "package.module" or "package.module:function".
NAMED_MODULE = re.compile(r"(?:import |\")(crl[\w.]+)")
ASSETS = (".html", ".css", ".js")


def key(module: str, arguments: Mapping[str, Any]) -> str:
    """The name of what `module` computes from `arguments`."""
    parts = [FORMAT_VERSION, module, source_digest(module), library_versions(), arguments]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


@cache
def keywords(module: str) -> list[str]:
    """The keyword-only parameters of a stage's `run`, which declare all that it depends on."""
    tree = ast.parse(_locate(module).read_bytes())
    run = next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "run")
    return [argument.arg for argument in run.args.kwonlyargs]


def reachable(module: str) -> dict[str, Path]:
    """The project's modules that `module` can load, itself included."""
    found: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in found:
            found[name] = _locate(name)
            waiting.extend(_imports(found[name]))
    return found


@cache
def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in NUMERICAL_LIBRARIES}


@cache
def installation() -> dict[str, str]:
    """What two processes must have in common to compute the same thing for a key.

    A GPU worker's build of a library, such as 2.4.0+cu124, counts as its plain version.
    """
    digest = xxhash.xxh3_128()
    # Installed, `crlflow` holds two of the other packages.
    files = {file for package in PACKAGES for file in _locate(package).parent.rglob("*")}
    sources = (file.read_bytes() for file in files if file.suffix in (".py", *ASSETS))
    for content in sorted(sources):
        digest.update(content)
    versions = {name: version.partition("+")[0] for name, version in library_versions().items()}
    return {"crlflow's source": digest.hexdigest()[:12], **versions}


@cache
def source_digest(module: str) -> str:
    parts = [(name, _file_digest(path)) for name, path in sorted(reachable(module).items())]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


@cache
def _file_digest(path: Path) -> str:
    """A template counts as source of the module whose name begins its own."""
    assets = sorted(file for file in path.parent.glob(f"{path.stem}.*") if file.suffix in ASSETS)
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in (path, *assets)))


@cache
def _is_module(name: str) -> bool:
    # The top packages only export other modules' names, and would make everything depend on everything.
    return name not in PACKAGES and name.startswith(PACKAGES) and _locate(name).exists()


@cache
def _locate(module: str) -> Path:
    package = next((package for package in PACKAGES if module.startswith(package)), module)
    spec = util.find_spec(package)
    assert spec is not None and spec.origin is not None
    if package == module:
        return Path(spec.origin)
    path = Path(spec.origin).parent.joinpath(*module.removeprefix(package).split("."))
    return path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")


@cache
def _imports(path: Path) -> list[str]:
    """The project's modules that a file names."""
    text = path.read_text(encoding="utf-8")
    names = NAMED_MODULE.findall(text)
    for module, members in FROM_IMPORT.findall(text):
        names.append(module)
        if module in PACKAGES or _locate(module).name == "__init__.py":
            names += [f"{module}.{member}" for member in re.findall(r"\w+", members)]
    return list(filter(_is_module, dict.fromkeys(names)))
