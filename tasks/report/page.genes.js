// The figures that are described on demand, since there is one for each perturbation, pair and node.
// They follow their namesakes in crlflow.tasks.figures.

const LARGEST_CHANGES = 20;
const MOST_NEIGHBOURS = 15;
const BOX = { width: 0.22, line: 14, padding: 14, gap: 10, letters: 12 };
const thinned = (...arms) => (arms.some((arm) => arm.changed > arm.size) ? " Only the clearest genes are drawn." : data.whole ? "" : " Only a sample of the unchanged genes is drawn.");
const reach = (values) => [Math.min, Math.max].map((end) => values.reduce((found, value) => end(found, value), 0));

// points: with `gene`, `x` and `y`. groups: each a name, a colour, a symbol and a test. order: those to label first.
function geneSeries(points, groups, order) {
  const span = (axis) => points.reduce((most, p) => Math.max(most, p[axis]), -Infinity) - points.reduce((least, p) => Math.min(least, p[axis]), Infinity);
  const [across, up, labelled] = [0.13 * span("x"), 0.05 * span("y"), []];
  for (const point of order.slice(0, 50)) {
    if (labelled.length < 10 && !labelled.some((each) => Math.abs(each.x - point.x) <= across && Math.abs(each.y - point.y) <= up)) labelled.push(point);
  }
  return groups.flatMap(([name, colour, symbol, holds]) => {
    const own = points.filter(holds);
    const [x, y, labels] = ["x", "y", "gene"].map((key) => own.map((point) => point[key]));
    const named = labelled.map((point) => own.indexOf(point)).filter((place) => place >= 0);
    return own.length ? [{ kind: "points", name, colour, symbol, size: colour === data.style.grey ? 4 : 7, x, y, labels, named }] : [];
  });
}

const bySize = (rows) => rows.toSorted((a, b) => Math.abs(b.log2_fold_change) - Math.abs(a.log2_fold_change));

function volcano(arm) {
  const [name, rows] = [`volcano-${arm.name}`, entriesOf(arm)];
  if (!arm.tested) {
    const top = bySize(rows).slice(0, LARGEST_CHANGES).sort((a, b) => b.log2_fold_change - a.log2_fold_change);
    const series = [[data.style.up, true], [data.style.down, false]].map(([colour, rises]) => {
      const own = top.filter((row) => row.log2_fold_change > 0 === rises);
      const labels = own.map((row) => row.gene);
      return { kind: "bars", colour, x: own.map((row) => row.log2_fold_change), y: labels, labels, links: labels.map((gene) => ["gene", gene]) };
    });
    const caption = "These changes were not tested, since the input holds no measure of their noise.";
    return { name, title: `Largest changes under ${arm.name}`, caption, height: 90 + 18 * top.length, x: data.unit, series };
  }
  const points = rows.map((row, place) => ({ ...row, x: row.log2_fold_change, y: Number(arm.evidence[place].toPrecision(4)) })).filter((row) => row.q_value !== null);
  const groups = [
    ["Not clearly changed", data.style.grey, "circle", (point) => !point.changed],
    ["Up", data.style.up, "triangle-up", (point) => point.changed && point.x > 0],
    ["Down", data.style.down, "triangle-down", (point) => point.changed && point.x <= 0],
  ];
  const caption = `Each point is a gene. The higher it is, the surer its change, up to 38.${thinned(arm)}`;
  const bar = { kind: "line", name: `q = ${data.fdr}`, x: reach(points.map((point) => point.x)), y: Array(2).fill(-Math.log10(data.fdr)), colour: data.style.grey, dashed: true };
  const series = [bar, ...geneSeries(points, groups, points.filter((point) => point.changed))];
  return { name, title: `What ${arm.name} changes`, caption, height: 420, x: data.unit, y: "Evidence (-log10 q-value)", series };
}

function comparison(first, second) {
  const isTested = first.tested || second.tested;
  const others = new Map(entriesOf(second).map((row) => [row.gene, row]));
  const points = entriesOf(first).flatMap(({ gene, log2_fold_change: x, changed: a }) =>
    others.has(gene) ? [{ gene, x, y: others.get(gene).log2_fold_change, a, b: others.get(gene).changed }] : [],
  ).filter(({ a, b }) => !isTested || (a !== null && b !== null));
  const groups = [
    [isTested ? "Changed in neither" : "Not tested", data.style.grey, "circle", ({ a, b }) => !a && !b],
    [`Only in ${first.name}`, data.style.down, "square", ({ a, b }) => a && !b],
    [`Only in ${second.name}`, data.style.up, "diamond", ({ a, b }) => !a && b],
    ["In both", "#009e73", "cross", ({ a, b }) => a && b],
  ];
  const order = points.filter(({ a, b }) => a || b || !isTested).sort((p, q) => Math.hypot(q.x, q.y) - Math.hypot(p.x, p.y));
  const caption = `Each point is a gene. One on the diagonal changes alike in both.${thinned(first, second)}`;
  const ends = reach(points.flatMap((point) => [point.x, point.y]));
  const diagonal = { kind: "line", x: ends, y: ends, colour: data.style.grey, dashed: true };
  const [x, y] = [first, second].map((arm) => `${data.unit} under ${arm.name}`);
  return { name: `${first.name}-against-${second.name}`, title: `${first.name} against ${second.name}`, caption, height: 420, x, y, series: [diagonal, ...geneSeries(points, groups, order)] };
}

function wrapped(name) {
  const lines = [""];
  for (const word of name.match(/[^/_ ]*[/_ ]|[^/_ ]+/gu)) {
    for (const part of word.match(new RegExp(`.{1,${BOX.letters}}`, "gsu"))) {
      if ((lines.at(-1) + part).trimEnd().length > BOX.letters) lines.push("");
      lines.push(lines.pop() + part);
    }
  }
  return lines.map((line) => line.trimEnd());
}

function neighbourhood(edges, kind, node, context) {
  const sides = ["target", "source"].map((end) => edges.filter((edge) => edge[end] === node).slice(0, MOST_NEIGHBOURS));
  const names = [sides[0].map((edge) => edge.source), [node], sides[1].map((edge) => edge.target)];
  const tall = Math.max(...names.flat().map((name) => wrapped(name).length)) * BOX.line + BOX.padding;
  const height = (tall + BOX.gap) * Math.max(...names.map((column) => column.length));
  const columns = names.map((column, n) =>
    column.map((name, i) => ({ lines: wrapped(name), x: 0.12 + 0.38 * n, y: height / 2 + (tall + BOX.gap) * (i - (column.length - 1) / 2), width: BOX.width, height: tall, link: [kind, name] })),
  );
  const middle = Object.assign(columns[1][0], { height: Math.max(tall, 12 * (1 + sides[0].length)) }).height;
  const steps = Array.from({ length: 13 }, (_, i) => i / 12);
  const eased = steps.map((t) => Math.min(Math.max(1.3 * t - 0.1, 0), 1)).map((t) => t * t * (3 - 2 * t));
  const series = sides.flatMap((side, n) =>
    side.map((edge, i) => {
      const heights = [columns[2 * n][i].y, height / 2 + middle * ((i + 1) / (side.length + 1) - 0.5)];
      const [[from, to], raises] = [n ? heights.reverse() : heights, edge.weight > 0];
      return {
        kind: "line", x: steps.map((t) => 0.23 + 0.38 * n + 0.15 * t), y: eased.map((t) => from + t * (to - from)), size: 11, dashed: edge.kind !== "direct",
        colour: raises ? data.style.up : data.style.down, symbol: raises ? "triangle-right" : "line-ns",
        labels: [`${edge.source} ${raises ? "raises" : "lowers"} ${edge.target}`], links: [[`${kind}-edge`, edge.source, edge.target, context].filter(Boolean)],
      };
    }),
  );
  const drawn = series.length < edges.length ? ` These are ${series.length} of its ${count(edges.length, "edge")}.` : "";
  return { name: `around-${node}`, title: `Around ${node}${context && `, in ${context}`}`, caption: data.style.key + drawn, height, series, boxes: columns.flat(), keyed: true };
}
