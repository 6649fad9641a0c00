// The view of one perturbation, gene, program, pair or edge. Each returns its title and its parts, or null.

const MOST_COMPARED = 6;
// Below these, an edge is said to repeat badly and a guide to disagree.
const WEAK_SUPPORT = 0.75;
const WEAK_AGREEMENT = 0.5;
const PROGRAM = "A program is what its strongest perturbation does to the cell, not the gene of its name. After a knockout, it is the loss of that gene.";
const GRAPHS = { gene: ["network", "withheld"], program: ["edges", "candidates"] };

const contextHeading = (context) => context && element("h3", { className: "context" }, `In ${context}`);
const ofArm = (table, arm) => where(table, (row) => row.perturbation === arm.perturbation && inContext(row, arm.context));
const tableIf = (title, table, file, hidden = []) => table.rows.length > 0 && [heading(title), tableView({ ...table, hidden }, file)];

function geneTable(rows, hidden) {
  const columns = ["perturbation", "gene", "log2_fold_change", "q_value", "changed", ...(rows[0]?.context ? ["context"] : [])];
  return { name: "genes", columns, rows, hidden, filtered: true };
}

function edgesAround(kind, node, context) {
  const [called, others] = GRAPHS[kind].map((name) => where(name, (edge) => (edge.source === node || edge.target === node) && (context === undefined || inContext(edge, context))));
  const figures = [...Map.groupBy(called.rows, (edge) => edge.context ?? "")].map(([name, edges]) => figureView(neighbourhood(edges, kind, node, name)));
  const none = called.isCut ? `The page holds no edge of it. ${called.name}.csv has them all.` : "No edge is called to or from it. That does not show that there is none.";
  return [
    heading("Its edges"),
    called.rows.length ? [figures, tableView(called, `edges-${node}`)] : paragraph(none),
    tableIf("Edges that did not hold up", others, `withheld-${node}`),
  ];
}

function ownChange(arm) {
  if (arm.own === null) return genePlace.has(arm.node) ? "not tested" : "not known, since its own gene is not measured";
  const isChance = ofArm("checks", arm).rows.some(({ check }) => check === data.unmoved);
  const lost = data.unit === "Log2 fold change" && arm.own < 0 ? `down by ${percent(1 - 2 ** arm.own)}, ` : "";
  return `${isChance ? "within chance: " : lost}${data.unit.toLowerCase()} ${figureOf(arm.own)} in ${arm.node}`;
}

function armFacts(arm, row) {
  const isSpread = row.verdict === "detected" && !arm.changed;
  const facts = [
    ["Effect", row.verdict + (row.q_value === null ? "" : ` (false-call rate ${chance(row.q_value)})`)],
    row.detectable_effect !== null && ["It could show", `an effect of ${figureOf(row.detectable_effect)} standard deviations or more, in genes that vary together`],
    row.detectable_scattered !== null && ["Scattered over unrelated genes", `an effect of ${figureOf(row.detectable_scattered)} or more`],
    row.detectable_change !== null && ["In a well-measured gene", `a fall of ${figureOf(row.detectable_change)} or more (${data.unit.toLowerCase()})`],
    [wordsFor({}, "n_cells")[0], figureOf(row.n_cells) || "not given"],
    [row.direction === "up" ? "Activation" : row.direction ? "Knockdown" : "Its own gene", ownChange(arm)],
    ["Genes changed", arm.tested ? `${figureOf(arm.changed)} of ${figureOf(arm.tested)} tested${isSpread ? ". Its effect shows only in many genes together" : ""}` : "not tested"],
    ["Program", row.program ? programLink(row.program) : "none"],
    row.responder_fraction !== null && ["Cells that respond", percent(row.responder_fraction) + (row.responder_low === null ? "" : ` (${percent(row.responder_low)} to ${percent(row.responder_high)})`)],
  ];
  return element("dl", {}, facts.filter(Boolean).map(([term, value]) => [element("dt", {}, term), element("dd", {}, value)]));
}

function armView(arm) {
  const [row] = ofArm("perturbations", arm).rows;
  const doubts = ofArm("checks", arm).rows.map(({ check, detail }) => [element("strong", {}, `${check[0].toUpperCase()}${check.slice(1)}. `), detail]);
  const guides = tableIf("Its guides", ofArm("guides", arm), `guides-${arm.name}`, ["perturbation", "context"]);
  if (!row || !arm.size) return [contextHeading(arm.context), paragraph("It was not tested: it has too few cells, or no controls of its own."), list(doubts), guides];
  const rows = arm.tested ? entriesOf(arm).filter((each) => each.changed || data.whole) : bySize(entriesOf(arm));
  const near = arm.near.map(([place, cosine]) => ({ perturbation: data.arms[place].perturbation, cosine }));
  return [
    contextHeading(arm.context),
    armFacts(arm, row),
    doubts.length > 0 && element("aside", {}, heading("Doubts"), list(doubts)),
    figureView(volcano(arm)),
    rows.length > 0 && [heading(arm.tested ? "Its genes, the changed ones first" : "Its genes, the largest changes first"), tableView(geneTable(rows, ["perturbation", "context"]), `genes-${arm.name}`)],
    arm.changed > arm.size && note(`The page holds its ${figureOf(arm.size)} clearest genes. genes.csv has them all.`),
    !data.whole && note("effects.h5ad has every gene, changed or not."),
    guides,
    tableIf("What acts like it, or against it", { name: "neighbours", columns: ["perturbation", "cosine"], rows: near }, `neighbours-${arm.name}`),
    edgesAround("gene", arm.node, arm.context),
  ];
}

function perturbationView(name) {
  const arms = armsOf.get(name);
  if (!arms) return null;
  const [first, ...others] = arms.filter((arm) => arm.size);
  const [between] = where("contexts", (row) => row.perturbation === name && row.q_value !== null).rows;
  const holding = (table) => where(table, (row) => row.combination.includes(name) && membersOf(row.combination)?.includes(name));
  return [
    name,
    genePlace.has(arms[0].node) && paragraph("The perturbation. See also ", link(["gene", arms[0].node], `what moves the gene ${arms[0].node}`), "."),
    between && paragraph(between.q_value <= data.fdr ? `It acts differently between contexts, in ${count(between.n_genes, "gene")}.` : "No difference between its contexts was detected."),
    others.slice(0, MOST_COMPARED).map((other) => figureView(comparison(first, other))),
    arms.map(armView),
    tableIf("Its measured combinations", holding("interactions"), `interactions-${name}`),
    tableIf("Pairs to try with it", holding("pairs"), `pairs-${name}`),
  ];
}

function geneView(gene) {
  const aimed = [...new Set(data.arms.filter((arm) => arm.node === gene).map((arm) => arm.perturbation))];
  if (!genePlace.has(gene) && !aimed.length) return null;
  const isTested = data.arms.some((arm) => arm.tested);
  const found = bySize(data.arms.map((arm) => entryFor(arm, gene)).filter((row) => row && (row.changed !== false || data.whole)));
  const rows = found.toSorted((a, b) => b.changed - a.changed);
  const movers = new Set(rows.filter((row) => row.changed).map((row) => row.perturbation)).size;
  const leading = [...programs].filter(([, figure]) => figure.series.some((each) => each.labels.includes(gene))).map(([name]) => programLink(name));
  const answer = !genePlace.has(gene) ? "It was not measured, so nothing shows what moves it."
    : data.untested.includes(genePlace.get(gene)) ? "It was not tested: it is hardly seen, or does not vary."
    : !isTested ? "No change was tested. The largest come first."
    : movers ? `${count(movers, "perturbation")} ${movers === 1 ? "changes" : "change"} it.` : "No perturbation was found to change it.";
  return [
    `The gene ${gene}`,
    aimed.length > 0 && paragraph("It is the target of ", commas(aimed.map((name) => link(["perturbation", name]))), "."),
    leading.length > 0 && paragraph("It is among the leading genes of ", commas(leading), "."),
    heading("What moves it"),
    paragraph(answer),
    rows.length > 0 && tableView(geneTable(rows, ["gene"]), `movers-${gene}`),
    data.arms.some((arm) => arm.changed > arm.size || (!arm.tested && arm.size && !data.whole)) && note("The page holds only each perturbation's leading genes. effects.h5ad has them all."),
    aimed.length > 0 && edgesAround("gene", gene),
  ];
}

function programView(name) {
  const kin = where("hierarchy", (row) => row.family === name);
  if (!programs.has(name)) return kin.rows.length ? [`The family ${name}`, tableIf("Its programs, whose effects are alike", kin, `family-${name}`, ["family"])] : null;
  const own = (table) => where(table, (row) => row.program === name);
  return [
    `The program ${name}`,
    pathways.has(name) && paragraph("Its pathway is ", element("strong", {}, pathways.get(name)), ": the gene set that is most enriched among the genes that move with it."),
    !data.factors && paragraph(PROGRAM),
    figureView(data.figures["pictures-programs"] ?? programs.get(name)),
    tableIf("The perturbations that act on it", own("memberships"), `members-${name}`, ["program"]),
    tableIf("Its gene sets", own("enrichment"), `sets-${name}`, ["program"]),
    edgesAround("program", name),
  ];
}

const TYPES = {
  additive: "No clear departure from the sum of its singles was found.",
  synergy: "Synergy: together they do more than their sum.",
  suppression: "Suppression: together they do less than their sum.",
  redundancy: "Redundancy: they act alike, and together do about as much as one.",
  epistasis: "Epistasis: one masks the other.",
  neomorphic: "Neomorphic: together they mostly do what neither does alone.",
};

function interactionView(row, own) {
  const places = [1, 2, 3, 4, 5, 6, 7, 8].filter((place) => row[`single_${place}`]);
  const columns = ["single", "coefficient", "low", "high"];
  const rows = places.map((place) => Object.fromEntries(columns.map((column) => [column, row[`${column}_${place}`]])));
  const isLead = row.type && row.type !== "additive" && !row.confirmed;
  const here = (table) => ({ ...own(table), rows: own(table).rows.filter((each) => inContext(each, row.context ?? "")) });
  return [
    contextHeading(row.context),
    paragraph(isLead && [element("strong", {}, "No test confirms an interaction."), " Take this as a lead. "], element(isLead ? "span" : "strong", {}, TYPES[row.type] ?? "It has too few genes to test."), row.dominant && ` ${row.dominant} prevails.`),
    paragraph(row.q_value === null ? "It has no q-value." : `False-call rate: ${chance(row.q_value)}.`, row.relative_departure !== null && ` It departs from the sum by ${percent(row.relative_departure)} of its size.`),
    tableIf("How much of each single it holds (1 if they add)", { name: "coefficients", columns, rows }, `coefficients-${row.combination}`),
    tableIf("The genes that depart from the sum", here("interaction_genes"), `departing-${row.combination}`, ["combination", "context"]),
    tableIf("The error of each prediction of it", here("errors"), `errors-${row.combination}`, ["combination", "context"]),
  ];
}

function pairView(...names) {
  const [label, lacking] = [names.toSorted().join("+"), names.filter((name) => !armsOf.has(name))];
  if (names.length < 2 || new Set(names).size < names.length) return null;
  if (lacking.length) return Object.hasOwn(data.measured, label) ? [label, paragraph(`It was measured, but not ${lacking.join(" or ")} alone, so it has no sum to be compared with.`)] : null;
  const own = (table) => where(table, (row) => row.combination === label);
  const [measured, suggested] = [own("interactions").rows, own("pairs").rows];
  const rank = (row) => tables.get("pairs").rows.filter((each) => inContext(each, row.context ?? "")).indexOf(row) + 1;
  const [first, second] = names.map((name) => armsOf.get(name).filter((arm) => arm.size));
  const both = names.length === 2 && data.whole ? first.flatMap((a) => second.filter((b) => b.context === a.context).map((b) => [a, b])) : [];
  const quoted = /^\w[\w+.-]*$/.test(label) ? label : `-- '${label.replaceAll("'", "'\\''")}'`;
  const between = where("network", (edge) => [edge.source, edge.target].every((end) => names.some((name) => armsOf.get(name)[0].node === end)));
  return [
    label,
    paragraph("The combination of ", commas(names.map((name) => link(["perturbation", name]))), "."),
    measured.length ? measured.map((row) => interactionView(row, own)) : paragraph("It was not measured, or not in enough cells."),
    suggested.map((row) => paragraph(`It is suggestion ${figureOf(rank(row))}${row.context ? ` in ${row.context}` : ""}${row.in_panel ? ", and in the panel" : ""}. ${row.reason}`)),
    !measured.length && !suggested.length && paragraph("It is not among the suggestions."),
    Object.hasOwn(data.figures, `predicted-${label}`) && figureView(data.figures[`predicted-${label}`]),
    both.slice(0, MOST_COMPARED).map((arms) => figureView(comparison(...arms))),
    tableIf("Edges between them", between, `edges-${label}`),
    heading("To predict it"),
    paragraph(element("code", {}, `crlflow predict DIR --out pair.h5ad ${quoted}`)),
  ];
}

function edgeView(kind, source, target, context = "") {
  const among = (table) => where(table, (row) => inContext(row, context)).rows;
  const [called, others] = GRAPHS[kind].map(among);
  const joins = (from, to) => (row) => row.source === from && row.target === to;
  const edge = [...called, ...others].find(joins(source, target));
  if (!edge) return null;
  const to = (node) => link([kind, node]);
  const members = (node) => (kind === "gene" ? data.arms.filter((arm) => arm.node === node && arm.context === context) : among("perturbations").filter((row) => row.program === node).flatMap((row) => armsOf.get(row.perturbation).filter((arm) => arm.context === context)));
  const [sources, targets] = [source, target].map(members);
  const ofSource = (table) => where(table, (row) => inContext(row, context) && sources.some((arm) => arm.perturbation === row.perturbation));
  const moved = kind === "gene" ? [target] : [...new Set(targets.map((arm) => arm.node))];
  const changes = sources.flatMap((arm) => moved.map((gene) => entryFor(arm, gene))).filter(Boolean);
  const explains = (row) => called.some((next) => joins(row.target, target)(next) && row.weight * next.weight * edge.weight > 0);
  const through = called.filter((row) => row.source === source && explains(row)).map((row) => to(row.target));
  const guides = ofSource("guides").rows;
  const disagreeing = guides.filter((row) => row.agreement !== null && row.agreement < WEAK_AGREEMENT).map((row) => row.guide);
  const repeats = edge.support !== null && `It holds up at ${percent(edge.support)}. ${wordsFor({ name: GRAPHS[kind][0] }, "support")[1]}`;
  const against = [
    edge.reason && `It is not called: ${edge.reason}.`,
    sources.some((arm) => arm.size && !arm.tested) && "The input gives no measure of noise. The test takes it from how the other perturbations scatter.",
    tables.get(GRAPHS[kind][0]).isCut && "The page lacks some edges, so other paths and feedback may be missing from this list.",
    edge.kind !== "direct" && `It may pass through other ${kind}s.`,
    through.length > 0 && ["Another path leads there, through ", commas(through), "."],
    called.some(joins(target, source)) && ["There is also ", link([`${kind}-edge`, target, source, context].filter(Boolean), "an edge the other way"), ", so this may be feedback."],
    edge.support < WEAK_SUPPORT && repeats,
    guides.length < 2 && `The source has ${guides.length ? "one guide" : "no known guides"}, so an off-target effect cannot be ruled out.`,
    disagreeing.length > 0 && `These guides disagree with their siblings: ${disagreeing.join(", ")}.`,
    ...ofSource("checks").rows.slice(0, 8).map((row) => `${row.perturbation}: ${row.check}. ${row.detail}`),
    kind === "gene" && !data.located && "The input gives no positions of genes. Check that the target does not lie beside the source.",
    edge.kind === "direct" && (kind === "gene" ? "Direct only means that no measured RNA explains it. It may pass through proteins." : "Direct only means that no other program explains it."),
  ];
  const supporting = [
    edge.q_value !== null && `The false-call rate is ${chance(edge.q_value)}.`,
    `Its strength is ${figureOf(edge.weight)}. ${wordsFor({ name: GRAPHS[kind][0] }, "weight")[1]}`,
    edge.support >= WEAK_SUPPORT && repeats,
    edge.evidence && `It is seen in the ${edge.evidence}.`,
  ];
  return [
    `${source} ${edge.reason ? "may " + (edge.weight > 0 ? "raise" : "lower") : edge.weight > 0 ? "raises" : "lowers"} ${target}${context && `, in ${context}`}`,
    paragraph("Less of ", to(source), ` gives ${edge.weight > 0 ? "less" : "more"} of `, to(target), ", and the reverse for more. ", kind === "program" && !data.factors && PROGRAM),
    element("div", { className: "findings" }, element("article", { id: "for" }, heading("What speaks for it"), list(supporting)), element("article", { id: "against" }, heading("What speaks against it"), list(against))),
    changes.length > 0 && [heading("What perturbing the source does to the target"), tableView({ ...geneTable(changes, changes.some((row) => row.q_value !== null) ? ["context"] : ["context", "q_value"]), filtered: false }, `evidence-${source}-${target}`)],
    tableIf("The source's guides", ofSource("guides"), `guides-${source}`, ["context"]),
  ];
}

const VIEWS = new Map([
  ["perturbation", perturbationView],
  ["gene", geneView],
  ["program", programView],
  ["pair", pairView],
  ["gene-edge", (...names) => edgeView("gene", ...names)],
  ["program-edge", (...names) => edgeView("program", ...names)],
]);
