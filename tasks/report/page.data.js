// The page's data, and the few helpers that build its elements. Text only ever enters as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const collator = new Intl.Collator(undefined, { numeric: true });

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat(Infinity).filter(Boolean));
  return made;
}

const paragraph = (...children) => element("p", {}, ...children);
const note = (...children) => element("p", { className: "note" }, ...children);
const heading = (text) => element("h3", {}, text);
const list = (items) => element("ul", {}, items.filter(Boolean).map((item) => element("li", {}, item)));
const button = (text, ariaLabel, onclick) => element("button", { ariaLabel, onclick }, text);
const fold = (text) => String(text).normalize("NFKC").toLowerCase();
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const commas = (items) => items.flatMap((item, place) => (place ? [", ", item] : [item]));

// A view's address: its kind, then its names.
const address = ([kind, ...names]) => `#${kind}=${names.map(encodeURIComponent).join("&")}`;
const link = (view, text = view[1]) => element("a", { href: address(view) }, text);

function figureOf(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  if (Number.isInteger(value) || size >= 100) return Math.round(value).toLocaleString("en");
  return size < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

const chance = (q) => (q === null ? "not tested" : q < 1e-37 ? "<1e-37" : figureOf(q));

const tables = new Map(
  Object.entries(data.tables).map(([name, { columns, values, total }]) => {
    const row = (_, place) => Object.fromEntries(columns.map((column, i) => [column, values[i][place]]));
    const rows = (values[0] ?? []).map(row);
    return [name, { name, columns, rows, isCut: rows.length < total, filtered: name === "perturbations" }];
  }),
);

function where(name, holds) {
  const table = tables.get(name) ?? { name, columns: [], rows: [] };
  return { ...table, rows: table.rows.filter(holds) };
}

const inContext = (row, context) => (row.context ?? "") === context;
const armsOf = Map.groupBy(data.arms, (arm) => arm.perturbation);
const genePlace = new Map(data.genes.map((gene, place) => [gene, place]));
const programs = new Map(data.programs);
const pathways = new Map(data.pathways);
const pathwayOf = (program) => pathways.has(program) && element("span", { className: "note" }, ` [${pathways.get(program)}]`);
const programLink = (program) => [link(["program", program]), pathwayOf(program)];

async function unpacked(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

// Gives each arm its `genes`, their `changes` and the `evidence` for each. The first `changed` are significant.
async function loadEntries() {
  if (!data.arms.length) return;
  const buffer = await (await unpacked("entries")).arrayBuffer();
  const sizes = new Uint32Array(buffer, 0, data.arms.length);
  const total = (buffer.byteLength / 4 - sizes.length) / 3;
  let start = sizes.length;
  for (const [row, arm] of data.arms.entries()) {
    arm.size = sizes[row];
    arm.genes = new Uint32Array(buffer, 4 * start, arm.size);
    [arm.changes, arm.evidence] = [1, 2].map((part) => new Float32Array(buffer, 4 * (part * total + start), arm.size));
    start += arm.size;
  }
}

function entry(arm, place) {
  const evidence = arm.evidence[place];
  return {
    perturbation: arm.perturbation,
    gene: data.genes[arm.genes[place]] ?? `pixel value ${arm.genes[place]}`,
    log2_fold_change: Number(arm.changes[place].toPrecision(4)),
    q_value: Number.isNaN(evidence) ? null : Number((10 ** -evidence).toPrecision(2)),
    changed: Number.isNaN(evidence) ? null : place < arm.changed,
    context: arm.context,
  };
}

const entriesOf = (arm) => Array.from(arm.genes, (_, place) => entry(arm, place));

function entryFor(arm, gene) {
  const place = arm.genes && genePlace.has(gene) ? arm.genes.indexOf(genePlace.get(gene)) : -1;
  return place < 0 ? null : entry(arm, place);
}

function download(name, extension, href) {
  const plain = name.replace(/[^\p{L}\p{N}+-]+/gu, "_").slice(0, 100);
  element("a", { download: `${plain}.${extension}`, href }).click();
}

// The mark of UTF-8 is for Excel, and the apostrophe keeps a spreadsheet from running a name.
function downloadCsv(name, lines) {
  const field = (value) =>
    typeof value === "string" ? `"${value.replace(/^(?='*\s*[=+\-@\t\r])/, "'").replaceAll('"', '""')}"` : (value ?? "");
  const text = lines.map((line) => line.map(field).join(",") + "\n").join("");
  download(name, "csv", URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })));
}
