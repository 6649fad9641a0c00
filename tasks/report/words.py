"""The page's plain words for the columns of its tables, each with what the column holds."""

Words = dict[str, tuple[str, str]]

COLUMNS: Words = {
    "effect": ("Size of effect", "The distance from the controls, over all genes."),
    "q_value": ("False-call rate", "The share of false calls to expect among those at least this clear."),
    "responder_fraction": ("Share that responds", "The estimated share of its cells that responded."),
    "responder_low": ("At least", "The lower end of that share's 95% interval."),
    "responder_high": ("At most", "The upper end of that interval."),
    "n_genes": ("Genes", "The number of genes that are significant."),
    "genes": ("Clearest genes", "The first of those."),
    "verdict": ("Effect", "Whether an effect was detected. One that was not may still be there."),
    "checks": ("Doubts", "The checks that it failed."),
    "knockdown": (
        "Knockdown",
        "The share of the target's RNA that the guide's cells lack. Empty if that is not measured.",
    ),
    "agreement": (
        "Agrees with siblings",
        "1 if it does what the other guides do, 0 if either does nothing or something else.",
    ),
    "source": ("From", "The one that acts."),
    "target": ("To", "The one that is acted on."),
    "weight": ("Strength", "Positive if the source raises the target, and negative if it lowers it."),
    "support": ("Holds up", "How well it repeats, from 0 to 1."),
    "kind": ("Route", "Direct, or ancestral: it may pass through others."),
    "evidence": (
        "Seen in",
        "Shifts of the means, or in how the programs vary together from cell to cell (covariance).",
    ),
    "reason": ("Why", "The reason, in words."),
    "combination": ("Combination", "Several perturbations in one cell."),
    "type": (
        "Interaction",
        (
            "Synergy: more than the sum. Suppression: less. Redundancy: "
            "two alike singles do about as much as "
            "one. Epistasis: one masks the other. Neomorphic: mostly something new. Additive: "
            "no clear departure."
        ),
    ),
    "dominant": ("Prevails", "In epistasis, the single that masks the other."),
    "relative_departure": (
        "Departure",
        "How far it lies from the sum of its singles, as a share of that sum.",
    ),
    "additive": ("If they added", "The gene's mean if the singles' changes added."),
    "measured": ("Measured", "Its mean in the combination."),
    "score": ("Worth", "The expected interaction, discounted for like pairs above it. The best has 1."),
    "interaction": ("Expected departure", "From the sum of the singles, as a share of their size."),
    "cosine": ("Similarity", "Of the two singles' changes: 1 if alike, -1 if opposite."),
    "in_panel": ("In the panel", "Whether it is among the first --pair-budget pairs."),
    "error_ratio": (
        "Error",
        "The error of the predicted means, over that of adding the singles. Lower is better.",
    ),
    "low": ("At least", "The lower end of the 95% interval."),
    "high": ("At most", "Its upper end."),
    "without_targets": ("Without the targets", "The same error, leaving out the targeted genes."),
    "correlation": ("Correlation", "Between the predicted and the measured changes."),
    "residual_correlation": (
        "Beyond the sum",
        "The same correlation, after subtracting the sum of the singles.",
    ),
    "mmd": ("Distance of cells", "The maximum mean discrepancy between predicted and measured cells."),
    "energy": ("Energy distance", "Another distance between those cells."),
    "mmd_generated": ("Generated cells", "Their maximum mean discrepancy from held-out cells."),
    "mmd_floor": ("Real cells", "The same for other real cells, which is the best possible."),
    "mmd_control": ("Controls", "The same for the controls."),
    "r_hat": ("Chains agree", "R-hat, which is near 1 if they do."),
    "ess": ("Effective samples", "The number of independent cells that the chains are worth."),
}

GENE_EDGES: Words = {
    "weight": (
        "Strength",
        (
            "The share by which the target changes, allowing for escapers. "
            "Positive if the source activates it."
        ),
    ),
    "support": (
        "Holds up",
        (
            "The share of the source's guides or replicates that show it. "
            "Without any, the chance of calling it again."
        ),
    ),
}
PROGRAM_EDGES: Words = {
    "weight": (
        "Strength",
        (
            "From covariance, the target's change for one unit of the source. "
            "From means, the share of the target's own perturbation that the source's brings about."
        ),
    ),
    "support": (
        "Holds up",
        (
            "From covariance, the share of refits in which it holds. "
            "From means, the support of its edge between genes."
        ),
    ),
}
# Where a table uses a column's name in a sense of its own.
IN_TABLE: dict[str, Words] = {
    "network": GENE_EDGES,
    "withheld": GENE_EDGES,
    "edges": PROGRAM_EDGES,
    "candidates": PROGRAM_EDGES,
    "contexts": {
        "effect": (
            "Size of difference",
            "The length of the differences in change, over the genes that differ.",
        )
    },
    "memberships": {
        "weight": ("Weight", "How far it moves the program."),
        "se": ("Its error", "The weight's standard error."),
        "sign": ("Way", "1 if it raises the program, and -1 if it lowers it."),
    },
}
