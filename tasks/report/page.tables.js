// Tables that sort, filter, turn pages, lead to views, and can be saved.

const PAGE_ROWS = 20;
const PRINTED_ROWS = 200;
// What the overview leaves to a row's own view. A saved table has it all.
const HIDDEN = {
  perturbations: /^(direction|shared_response|responder_low|responder_high|detectable_change|detectable_scattered)$/,
  interactions: /^(single|coefficient|low|high)_\d$/,
  singles: /^mmd_published/,
  hierarchy: /^pathway/,
};
// The first columns, so that a narrow screen shows the answer.
const LEADING = { quality: ["check", "verdict", "value", "threshold"], perturbations: ["perturbation", "context", "verdict", "n_genes", "program"], interactions: ["combination", "context", "type", "dominant"], pairs: ["combination", "context", "reason"] };
const NODES = { network: "gene", withheld: "gene", edges: "program", candidates: "program" };

function wordsFor(table, column) {
  const own = { ...data.words[""], ...data.words[table.name] };
  return Object.hasOwn(own, column) ? own[column] : [column[0].toUpperCase() + column.slice(1).replaceAll("_", " ")];
}

function cellContent(table, row, column) {
  const value = row[column];
  if (column === "q_value") return chance(value);
  if (value === null && (column === "n_genes" || column === "changed")) return "not tested";
  if (typeof value !== "string" || !value) return figureOf(value);
  const pair = column === "combination" && membersOf(value);
  if (pair) return link(pair.length > 1 ? ["pair", ...pair] : ["perturbation", ...pair], value);
  if (["perturbation", "dominant", "single"].includes(column) && armsOf.has(value)) return link(["perturbation", value]);
  if (column === "gene" && genePlace.has(value)) return link(["gene", value]);
  if (column === "program") return programLink(value);
  if (column === "source" || column === "target") return NODES[table.name] === "program" ? programLink(value) : link([NODES[table.name], value]);
  return textOf(row, column);
}

const textOf = (row, column) => (column === "kind" && row.kind === "ancestral" ? "may be indirect" : typeof row[column] === "string" ? row[column] : "");

// Missing values go last in either direction.
function compare(a, b, direction) {
  const [aMissing, bMissing] = [a, b].map((value) => value === "" || value === null);
  if (aMissing || bMissing) return aMissing - bMissing;
  return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

// Every word must be somewhere in the row, so a pair is found either way round. Whole names come first.
function matching(table, rows, text) {
  const words = fold(text).split(/[\s+,]+/).filter(Boolean);
  if (!words.length) return rows;
  const gene = table.name === "perturbations" && data.genes.find((name) => fold(name) === fold(text.trim()));
  const rank = (row) => {
    const whole = fold(table.columns.map((column) => textOf(row, column)).join(" "));
    if (words.every((word) => whole.includes(word))) {
      const names = fold(Object.values(row)[0]).split(/[\s+,]+/);
      return words.every((word) => names.includes(word)) ? 0 : 1;
    }
    const arm = gene && armsOf.get(row.perturbation)?.find((each) => inContext(row, each.context));
    return arm && entryFor(arm, gene)?.changed ? 2 : 3;
  };
  const groups = Map.groupBy(rows, rank);
  return [0, 1, 2].flatMap((each) => groups.get(each) ?? []);
}

function tableView(table, file = table.name) {
  const rows = [...table.rows];
  const isBlank = (column) => !["q_value", "n_genes"].includes(column) && rows.every((row) => (row[column] ?? "") === "");
  const shown = [...new Set([...(LEADING[table.name] ?? []), ...table.columns])].filter(
    (column) => table.columns.includes(column) && !HIDDEN[table.name]?.test(column) && !table.hidden?.includes(column) && !isBlank(column),
  );
  const kindOf = (column) => (column === "q_value" || rows.some((row) => typeof row[column] === "number") ? "n" : "");
  const classes = shown.map(kindOf);
  const [body, position] = [element("tbody"), element("span", { className: "note", role: "status" })];
  const label = file.replaceAll("_", " ");
  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: `Filter ${label}`, oninput: () => refresh() });
  const back = button("Previous", `Previous ${label}`, () => show(start - PAGE_ROWS));
  const next = button("Next", `Next ${label}`, () => show(start + PAGE_ROWS));
  let [start, matches] = [0, rows];

  function line(row) {
    const cells = shown.map((column, i) => element("td", { className: String(row[column]).length > 30 ? "long" : classes[i] }, cellContent(table, row, column)));
    const edge = NODES[table.name] && [`${NODES[table.name]}-edge`, row.source, row.target, row.context].filter(Boolean);
    const evidence = edge && Object.assign(link(edge, "Evidence"), { ariaLabel: `Evidence for ${row.source} to ${row.target}` });
    return element("tr", {}, cells.slice(0, 2), edge && element("td", { className: "action" }, evidence), cells.slice(2));
  }

  function show(from, size = PAGE_ROWS) {
    const end = Math.min(from + size, matches.length);
    start = from;
    body.replaceChildren(...matches.slice(start, end).map(line));
    [back.disabled, next.disabled] = [start === 0, end === matches.length];
    position.textContent = matches.length ? `${start + 1} to ${end} of ${figureOf(matches.length)}` : "Nothing matches";
  }

  function refresh() {
    matches = matching(table, rows, filter.value);
    show(0);
  }

  const headers = shown.map((column, i) => {
    const sort = () => {
      const direction = headers[i].ariaSort === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      headers[i].ariaSort = direction > 0 ? "ascending" : "descending";
      rows.sort((a, b) => compare(a[column], b[column], direction));
      refresh();
    };
    return element("th", { className: classes[i], scope: "col" }, element("button", { onclick: sort }, wordsFor(table, column)[0]));
  });
  const save = button("CSV", `Save ${label} as CSV`, () => downloadCsv(file, [table.columns, ...matches.map((row) => table.columns.map((column) => row[column]))]));
  const isLong = rows.length > PAGE_ROWS;
  const explained = shown.map((column) => [column, ...wordsFor(table, column)]).filter((each) => each[2]);
  const meanings = explained.map(([column, plain, help, unit]) => [element("dt", {}, plain), element("dd", {}, `${help} `, element("code", {}, column), ` (${unit})`)]);
  const head = element("tr", {}, headers.slice(0, 2), NODES[table.name] && element("td", { className: "action" }), headers.slice(2));
  const view = element(
    "div",
    { className: "table" },
    element("div", { className: "tools" }, (isLong || table.filtered) && filter, isLong && [back, next], (isLong || table.filtered) && position, save),
    element("div", { className: "scroll", tabIndex: 0, role: "region", ariaLabel: label }, element("table", {}, element("thead", {}, head), body)),
    table.isCut && note("The page holds only the leading rows of this table, here and in what it saves. The results folder has them all."),
    meanings.length > 0 && element("details", { className: "terms" }, element("summary", {}, "What the columns mean"), element("dl", {}, meanings)),
  );
  view.dataset.table = file;
  const printed = table.name === "pairs" ? Math.max(rows.findLastIndex((row) => row.in_panel && !row.context) + 1, PAGE_ROWS) : PRINTED_ROWS;
  let left = 0;
  view.printing = (isOn) => (isOn ? ((left = start), show(0, printed)) : show(left));
  show(0);
  return view;
}
