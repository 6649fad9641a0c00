"""For each column of the results: the page's plain word for it, what it holds, and its unit.

The page and columns.csv both take them from here. `dictionary.py` fills in what stands in braces.
"""

Words = dict[str, tuple[str, str, str]]

NAME, TEXT, FLAG, SHARE, RATIO = "name", "text", "true or false", "share, 0 to 1", "ratio, no unit"
CORRELATION, SIGN, MMD = "from -1 to 1", "1 or -1", "squared MMD, no unit"

COLUMNS: Words = {
    "perturbation": ("Perturbation", "What was done to one target, by any of its guides.", NAME),
    "gene": ("Gene", "As the input names it.", NAME),
    "guide": ("Guide", "As the input names it. A cell with several has them all in one name.", NAME),
    "context": ("Context", "The level of --context.", NAME),
    "program": ("Program", "Named after its strongest perturbations. Empty where there is none.", NAME),
    "n_cells": ("{Rows}", "The {rows} that were used.", "{rows}"),
    "log2_fold_change": ("{Change}", "The gene's change against the controls.", "{change}"),
    "changed": ("Changed", "Whether it is significant at a rate of {fdr}.", FLAG),
    "effect": (
        "Size of effect",
        "The distance from the controls; for cells, along the components.",
        "{effect}",
    ),
    "q_value": (
        "False-call rate",
        "The share of false calls to expect among those at least this clear. Empty if not tested.",
        SHARE,
    ),
    "responder_fraction": ("Share that responds", "The estimated share of its cells that responded.", SHARE),
    "responder_low": ("At least", "The lower end of that share's 95% interval.", SHARE),
    "responder_high": ("At most", "The upper end of that interval.", SHARE),
    "direction": ("Direction", "Whether it pushes its target down or up. Empty if nothing shows it.", TEXT),
    "shared_response": (
        "Shared response",
        "How much of its squared shift is the response that unrelated perturbations share.",
        SHARE,
    ),
    "detectable_effect": (
        "Could show",
        "The smallest effect in genes that vary together that its cells would show with a chance of 80%.",
        "{effect}",
    ),
    "detectable_scattered": (
        "Could show if scattered",
        "The smallest effect with a chance of 80%, if it is spread over up to 100 genes that vary apart.",
        "{effect}",
    ),
    "detectable_change": (
        "Could show in a gene",
        "The same for a fall in one well-measured gene. Empty if not even its loss would show.",
        "{change}",
    ),
    "n_genes": ("Genes", "The number of genes that are significant.", "genes"),
    "genes": ("Clearest genes", "The first of those.", "names, parted by spaces"),
    "verdict": ("Effect", "Whether an effect was detected. One that was not may still be there.", TEXT),
    "checks": ("Doubts", "The checks that it failed.", TEXT),
    "check": ("Check", "The check that it failed.", TEXT),
    "detail": ("Detail", "What was found, in words.", TEXT),
    "knockdown": (
        "Knockdown",
        "The share of the target's RNA that the guide's cells lack. Empty if that is not measured.",
        "share, negative if they have more",
    ),
    "agreement": (
        "Agrees with siblings",
        "1 if it does what the other guides do, 0 if either does nothing or something else.",
        CORRELATION,
    ),
    "family": ("Family", "Programs with like effects, named after the first of them.", NAME),
    "n_perturbations": ("Perturbations", "Those that have it as their strongest program.", "perturbations"),
    "stability": ("Stability", "How well the program repeats under resampling or from other starts.", SHARE),
    "modelled": ("Modelled", "Whether the causal model of single cells has it.", FLAG),
    "pathway": (
        "Pathway",
        "Its most clearly enriched set of --gene-sets. Empty if none supports a name.",
        NAME,
    ),
    "pathway_direction": (
        "Pathway goes",
        "Whether the set's genes go up or down as the program rises.",
        TEXT,
    ),
    "pathway_q_value": ("Pathway's false-call rate", "The q-value of that enrichment.", SHARE),
    "gene_set": ("Gene set", "As --gene-sets names it.", NAME),
    "overlap": ("Overlap", "The program's leading genes that are in the set.", "genes"),
    "set_size": ("Set size", "The genes of the set that are in programs.csv.", "genes"),
    "source": ("From", "The one that acts.", NAME),
    "target": ("To", "The one that is acted on.", NAME),
    "kind": ("Route", "Direct, or ancestral: it may pass through others.", TEXT),
    "evidence": (
        "Seen in",
        "Shifts of the means, or in how the programs vary together from cell to cell (covariance).",
        TEXT,
    ),
    "reason": ("Why", "The reason, in words.", TEXT),
    "combination": ("Combination", "Several perturbations in one cell.", "names, joined by +"),
    "type": (
        "Interaction",
        (
            "Synergy: more than the sum. Suppression: less. Redundancy: two alike singles do about as much "
            "as one. Epistasis: one masks the other. Neomorphic: mostly something new. Additive: no clear "
            "departure."
        ),
        TEXT,
    ),
    "dominant": ("Prevails", "In epistasis, the single that masks the other.", NAME),
    "confirmed": ("Confirmed", "Whether a test confirms it. Otherwise its type is only a lead.", FLAG),
    "relative_departure": (
        "Departure",
        "How far it lies from the sum of its singles, as a share of that sum.",
        RATIO,
    ),
    "departure": ("Distance from the sum", "Over all genes, less the noise.", "{mean}"),
    "noise": ("Noise", "The distance that sampling alone would give.", "{mean}"),
    "scale": ("Scale", "The measured change as a multiple of the expected one.", RATIO),
    "single": ("Single", "One of the combination's members.", NAME),
    "coefficient": ("Coefficient", "How much of that single's change it holds: 1 if they add.", RATIO),
    "additive": ("If they added", "The gene's mean if the singles' changes added.", "{mean}"),
    "measured": ("Measured", "Its mean in the combination.", "{mean}"),
    "score": (
        "Worth",
        "The expected interaction, discounted for like pairs above it. The best has 1.",
        SHARE,
    ),
    "interaction": ("Expected departure", "From the sum of the singles, as a share of their size.", RATIO),
    "cosine": ("Similarity", "Of the two singles' changes: 1 if alike, -1 if opposite.", CORRELATION),
    "in_panel": ("In the panel", "Whether it is among the first --pair-budget pairs.", FLAG),
    "method": ("Method", "crlflow, a baseline, or the noise ceiling, which is the best possible.", NAME),
    "metric": (
        "Metric",
        (
            "l2: the distance of predicted from measured means. correlation: of their changes, or of their "
            "residuals from the sum. coverage: the share of genes within the interval. mmd and energy: "
            "distances between cells."
        ),
        NAME,
    ),
    "value": ("Value", "That of the metric.", "for l2, {mean}; for energy, principal components; else none"),
    "error_ratio": (
        "Error",
        "The error of the predicted means, over that of adding the singles. Lower is better.",
        RATIO,
    ),
    "low": ("At least", "The lower end of the 95% interval.", RATIO),
    "high": ("At most", "The upper end of the 95% interval.", RATIO),
    "without_targets": ("Without the targets", "The same error, leaving out the targeted genes.", RATIO),
    "correlation": ("Correlation", "Between the predicted and the measured changes.", CORRELATION),
    "residual_correlation": (
        "Beyond the sum",
        "The same correlation, after subtracting the sum of the singles.",
        CORRELATION,
    ),
    "mmd": ("Distance of cells", "The maximum mean discrepancy between predicted and measured cells.", MMD),
    "energy": ("Energy distance", "Another distance between those cells.", "principal components"),
    "mmd_generated": ("Generated cells", "Their maximum mean discrepancy from held-out cells.", MMD),
    "mmd_floor": ("Real cells", "The same for other real cells, which is the best possible.", MMD),
    "mmd_control": ("Controls", "The same for the controls.", MMD),
    "r_hat": ("Chains agree", "R-hat, which is near 1 if they do.", RATIO),
    "ess": ("Effective samples", "The number of independent cells that the chains are worth.", "cells"),
}

GENE_EDGES: Words = {
    "weight": (
        "Strength",
        "The share by which the target changes, allowing for escapers. Positive if the source activates it.",
        "{edge}",
    ),
    "support": (
        "Holds up",
        (
            "The share of the source's guides or replicates that show it. "
            "Without any, the chance of calling it again."
        ),
        SHARE,
    ),
}
PROGRAM_EDGES: Words = {
    "weight": (
        "Strength",
        (
            "From covariance, the target's change for one unit of the source. "
            "From means, the share of the target's own perturbation that the source's brings about."
        ),
        "from covariance, standard deviations; from means, a share",
    ),
    "support": (
        "Holds up",
        (
            "From covariance, the share of refits in which it holds. "
            "From means, the support of its edge between genes."
        ),
        SHARE,
    ),
}
OTHERS = "(any other)"
CONDITION = (
    "Condition",
    "Its label as it was read: control, a single or a combination. Empty if left out.",
    NAME,
)
RESPONDER = ("Responded", "The probability that it responded. Empty where that is not modelled.", SHARE)
EXPORTED: Words = {
    "X": ("Expression", "Of every gene, in each measured or predicted cell.", "{mean}"),
    "perturbation": ("Condition", "The control, or the combination.", NAME),
    "target_gene": ("Condition", "The same, with the word that cell-eval has for the controls.", NAME),
}
# Where a table or file uses a name in a sense of its own. The entry under "*" is for all its other columns.
IN_TABLE: dict[str, Words] = {
    "network": GENE_EDGES,
    "withheld": GENE_EDGES,
    "edges": PROGRAM_EDGES,
    "candidates": PROGRAM_EDGES,
    "quality": {
        "check": ("Check", "What was checked.", NAME),
        "value": (
            "Value",
            "What was measured, in the worst context. Empty if nothing was.",
            "the row's unit",
        ),
        "verdict": ("Verdict", "pass, fail or not run.", TEXT),
        "threshold": ("Needs", "The least value that passes. Most are conventions.", "the row's unit"),
        "unit": ("Unit", "That of the value and the threshold.", TEXT),
        "detail": ("Detail", "What was found, the weak points, and after a failure what to do.", TEXT),
    },
    "power": {
        "gene": ("Gene", "Empty, unless crlflow power was asked for a gene or an edge.", NAME),
        "question": ("Question", "What is to be found: perturbation, gene or edge.", TEXT),
        "detected": ("Detected", "Whether this screen called it.", FLAG),
        "observed": ("Size seen", "Its effect in this screen.", "{effect}"),
        "sought": (
            "Size sought",
            "What the needs are for, a convention. Empty if it was detected, and is sought as it is.",
            "{sought}",
        ),
        "cells_needed": ("Cells needed", "For a chance of 80%. Empty if 20,000 would not do.", "cells"),
        "controls_needed": ("With controls", "The controls that those go with.", "{rows}"),
        "guides_needed": ("With guides", "Empty if this screen does not show how guides vary.", "guides"),
        "replicates_needed": (
            "With replicates",
            "Empty if this screen does not show how replicates vary.",
            "replicates",
        ),
        "planned_cells": ("Planned", "Its {rows} in the next screen, here as in this one.", "{rows}"),
        "chance": ("Chance", "That a screen like this one calls it, going by what this one shows.", SHARE),
        "detectable": (
            "Could show",
            "The smallest size that has a chance of 80% in such a screen.",
            "{sought}",
        ),
    },
    "contexts": {
        "effect": (
            "Size of difference",
            "The length of the differences in change, over the genes that differ.",
            "{change}",
        )
    },
    "memberships": {
        "weight": ("Weight", "The program's share of its effect. Its weights add up to 1.", SHARE),
        "se": ("Its error", "The weight's standard error.", SHARE),
        "support": ("Holds up", "The share of resamples in which it has that program again.", SHARE),
        "sign": ("Way", "1 if it raises the program, and -1 if it lowers it.", SIGN),
    },
    "interactions": {
        "kind": ("Size", "By its scale alone: within noise, buffering, synergy or other. Go by type.", TEXT)
    },
    "enrichment": {
        "direction": ("Direction", "Whether these genes go up or down as the program rises.", TEXT),
        "genes": ("Genes", "Those of the overlap.", "names, parted by spaces"),
    },
    "programs": {
        "gene": COLUMNS["gene"],
        "*": ("Loading", "How the gene moves as this program rises.", "{loading}"),
    },
    "shared": {
        "gene": COLUMNS["gene"],
        "*": ("Shared response", "What it does to the gene under a typical active perturbation.", "{change}"),
    },
    "cell_programs": {
        "cell": ("Cell", "Its name in the input, as in cells.h5ad.", NAME),
        "condition": CONDITION,
        "responder": RESPONDER,
        "*": ("Program value", "{value} It is signed as its column of programs.csv is.", "{latent}"),
    },
    "columns": {
        "file": ("File", "The file of results.", NAME),
        "column": ("Column", "The column, or the field of an h5ad or GraphML file.", NAME),
        "unit": ("Unit", "Its unit in this run.", TEXT),
        "meaning": ("Meaning", "What it holds.", TEXT),
    },
    "effects.h5ad": {
        "X": (
            "Change",
            "Of each gene (columns) under each perturbation (rows). NaN if not tested.",
            "{change}",
        ),
        "se": ("Its error", "The change's standard error.", "{change}"),
        "tested": ("Tested", "Whether the perturbation has a q-value.", FLAG),
    },
    "cells.h5ad": {
        "crl_condition": CONDITION,
        "crl_context": COLUMNS["context"],
        "crl_responder": RESPONDER,
        "crl_activity": (
            "Activity",
            "One program's pathway score, which is high when its leading genes are.",
            "{activity}",
        ),
        OTHERS: ("Of the input", "The input's own columns, and any number of its lane.", "as in the input"),
        "X_crl": ("Latent values", "The programs' levels, in the order of programs.csv.", "{latent}"),
        "U_crl": (
            "Noise",
            "Each factor's own noise, without what its parents pass on.",
            "the model's own scale",
        ),
        "X_crl_activity": ("Activities", "All of them, in the order of programs.csv.", "{activity}"),
        "X_umap": ("Map", "The input's own UMAP.", "none"),
        "programs": ("Programs", "Their names, in the order of programs.csv.", NAME),
        "crl_activities": (
            "Activities",
            "Each program's key in obs, its activity's sign against programs.csv, and its leading genes.",
            "table",
        ),
    },
    "graph.graphml": PROGRAM_EDGES
    | {
        "name": COLUMNS["program"],
        "perturbations": ("Members", "The program's perturbations.", "names, parted by spaces"),
    },
    "cell-eval-measured.h5ad": EXPORTED,
    "cell-eval-predicted.h5ad": EXPORTED,
}
