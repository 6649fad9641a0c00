// Starts the page, and shows the view that its address names.

const [view, overview] = ["view", "overview"].map((id) => document.getElementById(id));
const pageTitle = document.title;

function partsAt(hash) {
  const [, kind, names] = hash.match(/^#([a-z-]+)=(.*)$/s) ?? [];
  if (!VIEWS.has(kind)) return null;
  // The names are encoded as in a query, which is forgiving of an address that was cut short.
  const decoded = names.split("&").map((name) => new URLSearchParams(`name=${name.replaceAll("+", "%2B")}`).get("name"));
  return VIEWS.get(kind)(...decoded) ?? ["Not in this report", paragraph(`It has no ${kind.replace("-", " ")} ${decoded.join(", ")}. Try the search.`)];
}

// The last views are kept as they were left, so that going back finds their filters.
const KEPT_VIEWS = 12;
const visited = new Map();
const leftBy = new Map();
let turn = 0;

function viewAt(hash) {
  const [title, ...parts] = visited.has(hash) ? [] : (partsAt(hash) ?? []);
  const back = element("p", { className: "back" }, element("a", { href: "#findings" }, "Back to the findings"));
  if (title) visited.set(hash, element("div", {}, back, element("h1", { tabIndex: -1 }, title), parts));
  const [[oldest, dropped] = []] = visited;
  if (visited.size > KEPT_VIEWS && visited.delete(oldest)) dropped.querySelectorAll(".drawn").forEach((holder) => Plotly.purge(holder));
  return visited.get(hash);
}

async function route() {
  const [own, shown, wasAway] = [++turn, viewAt(location.hash), overview.hidden];
  const top = shown?.querySelector("h1");
  [view.hidden, overview.hidden] = [!shown, Boolean(shown)];
  view.replaceChildren(...(shown ? [shown] : []));
  document.title = top ? `${top.textContent} · ${pageTitle}` : pageTitle;
  if (history.state && (shown || wasAway)) {
    scrollTo(0, history.state.left);
    (leftBy.get(location.hash) ?? top)?.focus({ preventScroll: true });
  } else if (shown) {
    top.focus({ preventScroll: true });
    scrollTo(0, 0);
  } else if (wasAway) document.getElementById(location.hash.slice(1))?.scrollIntoView();
  document.body.ariaBusy = "true";
  await plotlyLoaded;
  await drawFigures(shown ?? overview);
  if (own === turn) document.body.ariaBusy = "false";
}

function remember({ target }) {
  history.replaceState({ left: scrollY }, "");
  leftBy.set(location.hash, target.closest?.("main a"));
}

function startTheme() {
  const toggle = document.getElementById("theme");
  const set = (isDark) => {
    toggle.ariaPressed = String(isDark);
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
  };
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", () => set(system.matches));
  toggle.addEventListener("click", () => set(toggle.ariaPressed !== "true"));
  set(system.matches);
}

// Paper has no folds and no pages to turn.
let unfolded = [];
function printing(isOn) {
  if (isOn) unfolded = [...document.querySelectorAll("details:not([open], :has(table))")];
  unfolded.forEach((each) => (each.open = isOn));
  document.querySelectorAll(".table").forEach((table) => table.printing(isOn));
  scaleFigures(isOn);
}

for (const place of overview.querySelectorAll("[data-table]")) place.replaceWith(tableView(tables.get(place.dataset.table)));
for (const place of overview.querySelectorAll("[data-figure]")) place.replaceWith(figureView(data.figures[place.dataset.figure]));
startTheme();
startSearch();
document.body.ariaBusy = "true";
const plotlyLoaded = loadPlotly();
loadEntries().then(() => {
  addEventListener("hashchange", route);
  route();
});
addEventListener("click", remember, true);
addEventListener("beforeprint", () => printing(true));
addEventListener("afterprint", () => printing(false));
