// One search for perturbations, genes, programs and pairs.

const MOST_RESULTS = 12;
const MOST_MEMBERS = 8;
const foldedNames = Map.groupBy(armsOf.keys(), fold);
const index = [
  ...[...armsOf.keys()].map((name) => ["perturbation", name]),
  ...[...programs.keys()].map((name) => ["program", name]),
  ...data.genes.map((name) => ["gene", name]),
].map((view) => ({ view, folded: fold(view[1]) }));
// These lead to another's view: a pathway to its programs', a guide to its perturbation's, and a measured pair without its singles to its own.
for (const [name, pathway] of pathways) {
  index.push(...[pathway, pathway.replaceAll("_", " ")].map((text) => ({ view: ["program", name], folded: fold(text) })));
}
for (const { guide, perturbation } of tables.get("guides").rows) {
  if (armsOf.has(perturbation)) index.push({ view: ["perturbation", perturbation], folded: fold(guide) });
}
for (const names of Object.values(data.measured).filter((each) => !each.every((name) => armsOf.has(name)))) {
  index.push(...[names, names.toReversed()].map((each) => ({ view: ["pair", ...names], folded: fold(each.join("+")) })));
}

// The perturbations that a text joins, or null. A name may itself hold a plus or a space.
function membersOf(text, joint = /\+/g, room = MOST_MEMBERS) {
  const known = (part) => (armsOf.has(part.trim()) ? part.trim() : foldedNames.get(fold(part.trim()))?.[0]);
  if (known(text)) return [known(text)];
  for (const { index: at, 0: sign } of room > 1 ? text.matchAll(joint) : []) {
    const [first, rest] = [known(text.slice(0, at)), text.slice(at + sign.length)];
    const others = first && membersOf(rest, joint, room - 1);
    if (others) return [first, ...others];
  }
  return null;
}

// Pairs of a whole name and the beginning of another, in either order.
function pairsFor(text) {
  const joint = /\s*[+,&_]\s*|\s+(?:and\s+|x\s+)?/gi;
  const whole = membersOf(text, joint);
  if (whole?.length > 1) return new Set(whole).size === whole.length ? [whole] : [];
  return [...text.matchAll(joint)].flatMap(({ index: at, 0: sign }) => {
    const parts = [text.slice(0, at), text.slice(at + sign.length)].map(fold);
    return [parts, parts.toReversed()].flatMap(([name, start]) =>
      (foldedNames.get(name) ?? []).flatMap((first) => [...armsOf.keys()].filter((second) => second !== first && fold(second).startsWith(start)).map((second) => [first, second])),
    );
  });
}

function search(text) {
  const wanted = fold(text);
  const groups = Map.groupBy(index, ({ folded }) => (folded === wanted ? 0 : folded.startsWith(wanted) ? 1 : folded.includes(wanted) ? 2 : 3));
  const [exact, ...near] = [0, 1, 2].map((rank) => (groups.get(rank) ?? []).map(({ view }) => view));
  const pairs = pairsFor(text).map((names) => ["pair", ...names.toSorted()]);
  // Of names that differ only in case, the one that was typed comes first.
  const found = [...exact.toSorted((a, b) => (b[1] === text) - (a[1] === text)), ...pairs, ...near.flat()];
  return [...new Map(found.map((view) => [view.join("\n"), view])).values()];
}

function startSearch() {
  const [input, results] = ["search", "results"].map((id) => document.getElementById(id));
  const close = () => (results.hidden = true);
  const refresh = () => {
    const text = input.value.trim();
    const found = text ? search(text) : [];
    const item = (view) => element("li", {}, link(view, [view.slice(1).join("+"), view[0] === "program" && pathwayOf(view[1]), " ", element("span", { className: "note" }, view[0])]));
    results.querySelector("ul").replaceChildren(...found.slice(0, MOST_RESULTS).map(item));
    results.querySelector("p").textContent = found.length ? `${count(found.length, "result")}${found.length > MOST_RESULTS ? `, of which the first ${MOST_RESULTS}` : ""}` : "No perturbation, gene, program or pair has that name.";
    results.hidden = !text;
  };
  input.addEventListener("input", refresh);
  input.addEventListener("click", refresh);
  results.addEventListener("click", close);
  input.form.addEventListener("submit", (event) => {
    event.preventDefault();
    refresh();
    results.querySelector("a")?.click();
  });
  input.form.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") [input.focus(), close()];
    if (!step) return;
    event.preventDefault();
    if (results.hidden) refresh();
    const stops = [input, ...results.querySelectorAll("a")];
    stops.at((stops.indexOf(document.activeElement) + step) % stops.length).focus();
  });
  for (const kind of ["focusin", "pointerdown"]) addEventListener(kind, ({ target }) => input.form.contains(target) || close());
}
