"use strict";

const PAGE_ROWS = 30;
const collator = new Intl.Collator(undefined, { numeric: true });

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// Missing values go last in either direction.
function compare(first, second, direction) {
  const [a, b] = [first, second].map((cell) => ("value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent));
  const [aMissing, bMissing] = [a, b].map((value) => value === "" || Number.isNaN(value));
  if (aMissing || bMissing) return aMissing - bMissing;
  return direction * (typeof a === "number" ? a - b : collator.compare(a, b));
}

// Sorting for every table, and a filter and pages for a long one.
function enhance(holder) {
  const body = holder.querySelector("tbody");
  const rows = [...body.rows];
  const filter = element("input", { type: "search", placeholder: `Filter ${holder.dataset.label}` });
  const [back, next] = ["Previous", "Next"].map((textContent) => element("button", { textContent }));
  const position = element("span", { className: "note" });
  let start = 0;

  function show(from) {
    const wanted = filter.value.trim().toLowerCase();
    const matches = rows.filter((row) => [...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted)));
    const end = Math.min(from + PAGE_ROWS, matches.length);
    start = from;
    body.replaceChildren(...matches.slice(start, end));
    back.disabled = start === 0;
    next.disabled = end === matches.length;
    position.textContent = matches.length ? `${start + 1} to ${end} of ${matches.length}` : "Nothing matches";
  }

  const headers = holder.querySelectorAll("th");
  headers.forEach((header, column) => {
    header.replaceChildren(element("button", { textContent: header.textContent }));
    header.addEventListener("click", () => {
      const direction = header.ariaSort === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.ariaSort = direction > 0 ? "ascending" : "descending";
      rows.sort((a, b) => compare(a.cells[column], b.cells[column], direction));
      show(0);
    });
  });
  if (rows.length <= PAGE_ROWS) return;
  filter.ariaLabel = filter.placeholder;
  filter.addEventListener("input", () => show(0));
  back.addEventListener("click", () => show(start - PAGE_ROWS));
  next.addEventListener("click", () => show(start + PAGE_ROWS));
  const tools = element("div", { className: "tools" });
  tools.append(filter, back, next, position);
  holder.before(tools);
  addEventListener("beforeprint", () => body.replaceChildren(...rows));
  addEventListener("afterprint", () => show(start));
  show(0);
}

document.querySelectorAll(".table").forEach(enhance);

const groups = document.querySelectorAll(".umap button");
groups.forEach((button) =>
  button.addEventListener("click", () => {
    const chosen = button.ariaPressed === "true" ? null : button.dataset.group;
    groups.forEach((other) => (other.ariaPressed = String(other.dataset.group === chosen)));
    for (const dots of document.querySelectorAll(".umap path")) {
      dots.classList.toggle("faded", chosen !== null && dots.dataset.group !== chosen);
    }
  }),
);
