// A figure, as crlflow.tasks.figures.spec describes it, drawn by Plotly.

const INK = "#1c2530";
const CONFIG = { displayModeBar: false, responsive: true, showTips: false };
const SAVED_WIDTH = 760;

// Plotly reads tags and entities in a label, and pairs of dollars as mathematics.
const literal = (text) => String(text).replace(/[&<>$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

async function loadPlotly() {
  document.head.append(element("script", { textContent: await (await unpacked("plotly")).text() }));
}

function tracesOf(series, firstBar) {
  const { kind, x, y, colour: color, symbol, name, size, labels = [], named = [], links = [] } = series;
  const common = { x, y, name: literal(name ?? ""), showlegend: Boolean(name), hovertext: labels.map(literal), links };
  if (kind === "bars") {
    return [{ ...common, type: "bar", orientation: "h", y: y.map((_, i) => firstBar + i), marker: { color }, hoverinfo: "text+x" }];
  }
  if (kind === "line") {
    const line = { color, width: 1.8, dash: series.dashed ? "dash" : "solid" };
    const head = { x: x.slice(-1), y: y.slice(-1), mode: "markers", marker: { color, symbol, size, line: { color, width: 2.5 } } };
    if (!symbol) return [{ ...common, mode: "lines", line: { ...line, width: 1 }, hoverinfo: "skip" }];
    return [{ ...common, mode: "lines", line }, { ...common, ...head }].map((trace) => ({
      ...trace, hoverinfo: "text", hovertext: common.hovertext[0], links: x.map(() => links[0]), cliponaxis: false,
    }));
  }
  const text = labels.map((label, i) => (named.includes(i) ? literal(label) : ""));
  const marks = { mode: named.length ? "markers+text" : "markers", text, textposition: "top center", textfont: { size: 11 } };
  const leads = links.length ? links : labels.map((label) => genePlace.has(label) && ["gene", label]);
  return [{ ...common, ...marks, links: leads, marker: { color, symbol: series.hollow ? `${symbol}-open` : symbol, size }, cliponaxis: false, hoverinfo: labels.length ? "text+x+y" : "name" }];
}

function heatTrace({ values, marks, rows, columns, unit, limit, links }) {
  const isSigned = values.some((row) => row.some((value) => value < 0));
  const colours = [...(isSigned ? [data.style.down] : []), "#f2f2f2", data.style.up];
  return {
    type: "heatmap", z: values, zmin: isSigned ? -limit : 0, zmax: limit, hoverongaps: false, hoverinfo: "text+z", links,
    colorscale: colours.map((colour, i) => [i / (colours.length - 1), colour]),
    hovertext: rows.map((row) => columns.map((column) => literal(`${row} · ${column}`))),
    text: marks, texttemplate: "%{text}", textfont: { size: 10, color: INK },
    colorbar: { title: { text: literal(unit), side: "top" }, thickness: 12, len: 200, lenmode: "pixels", outlinewidth: 0 },
  };
}

function plotOf(figure) {
  const { series = [], boxes = [], heat } = figure;
  const axis = (title) => ({ title: { text: literal(title ?? "") }, visible: Boolean(title), automargin: true, fixedrange: !title, gridcolor: "#8882", zerolinecolor: "#8888" });
  const ticks = (names) => ({ visible: true, fixedrange: true, showgrid: false, zeroline: false, tickfont: { size: 11 }, tickvals: names.map((_, i) => i), ticktext: names.map(literal) });
  const layout = {
    height: figure.height, margin: { l: 8, r: 24, t: 16, b: 8 }, paper_bgcolor: "#fff", plot_bgcolor: "#fff", hovermode: "closest",
    font: { family: "system-ui, sans-serif", size: 12, color: INK }, xaxis: axis(figure.x), yaxis: axis(figure.y),
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", itemsizing: "constant" }, dragmode: false,
  };
  const bars = [];
  const traces = series.flatMap((each) => {
    const made = tracesOf(each, bars.length);
    if (each.kind === "bars") bars.push(...each.y);
    return made;
  });
  if (bars.length) Object.assign(layout.yaxis, ticks(bars), { autorange: "reversed" });
  if (heat) {
    traces.push(heatTrace(heat));
    Object.assign(layout.yaxis, ticks(heat.ticks[0]), { autorange: "reversed" });
    Object.assign(layout.xaxis, ticks(heat.ticks[1]), { tickangle: -90, side: "top" });
  }
  if (boxes.length) {
    layout.margin = { l: 0, r: 0, t: 0, b: 0 };
    [layout.xaxis.range, layout.yaxis.range] = [[0, 1], [figure.height, 0]];
    layout.shapes = boxes.map(({ x, y, width, height }) => ({
      type: "rect", x0: x - width / 2, x1: x + width / 2, y0: y - height / 2, y1: y + height / 2, layer: "below", fillcolor: "#8892a022", line: { color: data.style.grey, width: 1 },
    }));
    layout.annotations = boxes.map(({ x, y, lines }) => ({ x, y, text: lines.map(literal).join("<br>"), showarrow: false, captureevents: true, font: { size: 11 } }));
  }
  return { data: traces, layout };
}

const leastWidth = ({ heat }) => (heat ? 170 + 7 * Math.max(...heat.ticks[0].map((name) => name.length)) + 12 * Math.max(heat.columns.length, 10) : 0);

async function pictureAsSvg(source) {
  const image = element("img", { src: source });
  await image.decode();
  const size = `width="${image.naturalWidth}" height="${image.naturalHeight}"`;
  return `data:image/svg+xml,${encodeURIComponent(`<svg xmlns="http://www.w3.org/2000/svg" ${size}><image ${size} href="${source}"/></svg>`)}`;
}

// On white and with its title, whatever the theme and the window.
async function saveFigure(figure, format) {
  if (figure.picture) return download(figure.name, format, format === "png" ? figure.picture : await pictureAsSvg(figure.picture));
  await plotlyLoaded;
  const plot = plotOf(figure);
  const key = figure.keyed ? figure.caption.match(/\S.{0,110}(?=\s|$)/g) : [];
  const below = { text: key.map(literal).join("<br>"), xref: "paper", yref: "paper", x: 0.5, y: 0, yanchor: "top", yshift: -6, showarrow: false, font: { size: 10 } };
  plot.layout.annotations = [...(plot.layout.annotations ?? []), ...(key.length ? [below] : [])];
  plot.layout.margin.b += 16 * key.length;
  Object.assign(plot.layout, { title: { text: literal(figure.title), font: { size: 14 }, yref: "container", y: 1, yanchor: "top", pad: { t: 10 }, automargin: true } });
  plot.layout.margin.t += 36;
  const size = { width: Math.max(SAVED_WIDTH, leastWidth(figure)), height: figure.height + 36 + 16 * key.length, scale: format === "png" ? 3 : 1 };
  download(figure.name, format, await Plotly.toImage(plot, { format, ...size }));
}

// The figure's numbers, for those who cannot see it or want to draw their own.
function linesOf({ heat, series = [], x, y }) {
  if (heat) return [["", ...heat.columns], ...heat.rows.map((row, i) => [row, ...heat.values[i]])];
  const points = series.filter((each) => each.kind !== "line").flatMap((each) => each.x.map((value, i) => [each.name ?? "", each.labels?.[i] ?? "", value, each.kind === "bars" ? null : each.y[i]]));
  return [["group", "name", x || "x", y || "y"], ...points];
}

async function drawInto(holder, figure) {
  const { data: traces, layout } = plotOf(figure);
  await Plotly.newPlot(holder, traces, layout, CONFIG);
  const follow = (view) => view && (location.hash = address(view));
  holder.on("plotly_click", ({ points: [point] }) => follow(point.data.links?.[figure.heat ? point.pointIndex[0] : point.pointIndex]));
  holder.on("plotly_clickannotation", ({ index }) => follow(figure.boxes[index].link));
  holder.classList.add("drawn");
}

function groupChooser(holder, figure) {
  const names = figure.series.map((each) => each.name);
  const onchange = ({ target }) => Plotly.restyle(holder, { opacity: names.map((_, i) => (target.selectedIndex && target.selectedIndex !== i + 1 ? 0.06 : 1)) });
  return element("select", { ariaLabel: "Pick out a group", onchange }, ["All groups", ...names].map((name) => element("option", {}, name)));
}

// It is drawn by `drawFigures`, once it is in the page and has a width.
function figureView(figure) {
  const holder = figure.picture
    ? element("img", { src: figure.picture, alt: figure.title })
    : element("div", { className: "plot", role: "img", ariaLabel: figure.title, figure });
  if (!figure.picture) holder.style.cssText = `height:${figure.height}px;min-width:${leastWidth(figure)}px;max-width:${figure.heat ? 1.5 * leastWidth(figure) : SAVED_WIDTH}px`;
  const saves = ["svg", "png"].map((format) => button(format.toUpperCase(), `Save ${figure.title} as ${format.toUpperCase()}`, () => saveFigure(figure, format)));
  if (!figure.picture && !figure.boxes?.length) saves.push(button("CSV", `Save ${figure.title} as CSV`, () => downloadCsv(figure.name, linesOf(figure))));
  const view = element(
    "figure",
    {},
    element("div", { className: "tools" }, element("h4", {}, figure.title), figure.name === "cells" && groupChooser(holder, figure), saves),
    element("div", { className: "scroll", ...(figure.heat && { tabIndex: 0, role: "region", ariaLabel: figure.title }) }, holder),
    element("figcaption", {}, figure.caption),
  );
  view.dataset.figure = figure.name;
  return view;
}

async function drawFigures(within) {
  for (const holder of within.querySelectorAll(".plot")) {
    if (!holder.offsetWidth) continue;
    await (holder.layout ? Plotly.relayout(holder, { width: null }) : drawInto(holder, holder.figure)).catch(reportError);
    // Typing and clicks are served between figures.
    await new Promise(setTimeout);
  }
}

// With a view box, the style for print can fit a figure to the paper.
function scaleFigures(isOn) {
  for (const svg of document.querySelectorAll(".plot .main-svg")) {
    if (isOn) svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
    else svg.removeAttribute("viewBox");
    svg.closest(".plot").style.setProperty("--shape", `${svg.getAttribute("width")} / ${svg.getAttribute("height")}`);
  }
}
