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

async function route() {
  const [title, ...parts] = partsAt(location.hash) ?? [];
  const wasAway = overview.hidden;
  view.querySelectorAll(".drawn").forEach((holder) => Plotly.purge(holder));
  [view.hidden, overview.hidden] = [!title, Boolean(title)];
  document.title = title ? `${title} · ${pageTitle}` : pageTitle;
  if (title) {
    const top = element("h1", { tabIndex: -1 }, title);
    view.replaceChildren(element("div", {}, element("p", { className: "back" }, element("a", { href: "#findings" }, "Back to the findings")), top, parts));
    top.focus({ preventScroll: true });
    scrollTo(0, 0);
  } else {
    view.replaceChildren();
    const section = document.getElementById(location.hash.slice(1));
    // Going back returns to the place that was left. A link leads to its section.
    if (wasAway && history.state?.left !== undefined) scrollTo(0, history.state.left);
    else if (wasAway) section?.scrollIntoView();
  }
  document.body.ariaBusy = "true";
  await plotlyLoaded;
  await drawFigures(title ? view : overview);
  document.body.ariaBusy = "false";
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
  if (isOn) unfolded = [...document.querySelectorAll("details:not([open])")];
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
addEventListener("click", () => overview.hidden || history.replaceState({ left: scrollY }, ""), true);
addEventListener("beforeprint", () => printing(true));
addEventListener("afterprint", () => printing(false));
