"""The methods paragraph: the sentences of the stages that the results rest on, and their references."""

import re
from dataclasses import dataclass

from crl_core.wording import counted
from crlflow.tasks.quality.measures import FAIL, NOT_RUN, Quality, named
from crlflow.tasks.report.study import ENRICHMENT_FDR, NAMING_GENES, Study

FILE_NAME = "methods.txt"
# How a stage's sentence cites each work, how a paper does, and the reference.
WORKS = (
    (
        r"Anders and Huber 2010",
        "Anders and Huber 2010",
        "Anders S, Huber W (2010). Differential expression analysis for sequence count data. Genome Biology "
        "11(10), R106.",
    ),
    (
        r"Benjamini-Hochberg",
        "Benjamini-Hochberg (1995)",
        "Benjamini Y, Hochberg Y (1995). Controlling the false discovery rate: a practical and powerful "
        "approach to multiple testing. Journal of the Royal Statistical Society, Series B 57(1), 289-300.",
    ),
    (
        r"Efron et al\. 2001",
        "Efron et al. 2001",
        "Efron B, Tibshirani R, Storey JD, Tusher V (2001). Empirical Bayes analysis of a microarray "
        "experiment. Journal of the American Statistical Association 96(456), 1151-1160.",
    ),
    (
        r"Kori et al\.",
        "Kori et al. 2025",
        "Kori A, Balsells-Rodas C, Glocker B, Li Y, Locatello F (2025). Causal representation learning and "
        "inference via mixture-based priors. ICLR 2025 DeLTa Workshop.",
    ),
    (
        r"Lund et al\. 2012",
        "Lund et al. 2012",
        "Lund SP, Nettleton D, McCarthy DJ, Smyth GK (2012). Detecting differential expression in "
        "RNA-sequence data using quasi-likelihood with shrunken dispersion estimates. Statistical "
        "Applications in Genetics and Molecular Biology 11(5), Article 8.",
    ),
    (
        r"McInnes et al\. 2018",
        "McInnes et al. 2018",
        "McInnes L, Healy J, Melville J (2018). UMAP: uniform manifold approximation and projection for "
        "dimension reduction. arXiv:1802.03426.",
    ),
    (
        r"Norman et al\. 2019",
        "Norman et al. 2019",
        "Norman TM, Horlbeck MA, Replogle JM, Ge AY, Xu A, Jost M, Gilbert LA, Weissman JS (2019). Exploring "
        "genetic interaction manifolds constructed from rich single-cell phenotypes. Science 365(6455), "
        "786-793.",
    ),
    (
        r"Simes' rule",
        "Simes' (1986) rule",
        "Simes RJ (1986). An improved Bonferroni procedure for multiple tests of significance. Biometrika "
        "73(3), 751-754.",
    ),
    (
        r"Smyth 2004",
        "Smyth 2004",
        "Smyth GK (2004). Linear models and empirical Bayes methods for assessing differential expression in "
        "microarray experiments. Statistical Applications in Genetics and Molecular Biology 3(1), Article 3.",
    ),
    (
        r"Varici et al\.",
        "Varici et al. 2025",
        "Varici B, Acartürk E, Shanmugam K, Kumar A, Tajer A (2025). Score-based causal representation "
        "learning: linear and general transformations. Journal of Machine Learning Research 26(112), 1-90.",
    ),
)


@dataclass(frozen=True)
class Methods:
    paragraph: str
    references: list[str]

    @property
    def text(self) -> str:
        return "\n\n".join([self.paragraph, *["References"] * bool(self.references), *self.references])


def methods(study: Study) -> Methods:
    paragraph, references = " ".join(filter(None, _sentences(study))), []
    for pattern, citation, reference in WORKS:
        paragraph, cited = re.subn(pattern, citation, paragraph)
        references += [reference] * bool(cited)
    return Methods(paragraph, references)


def _sentences(study: Study) -> list[str]:
    """A stage that ran for nothing is left out, as `factors` is where no program was found."""
    fitted, is_validated = study.fitted, study.evaluation.headline["validated"]
    predicts = bool(is_validated or study.extrapolation.pairs["in_panel"].any())
    records = [
        study.screen,
        None if study.screen.image and not study.screen.singles else study.prepared,
        study.effects,
        study.programs,
        study.factors if predicts or (fitted and fitted.on_factors) else None,
        study.scores,
        fitted,
        study.network,
        study.graph if study.programs.names else None,
    ]
    return [
        f"The data were analysed with crlflow {study.version} (seed {study.seed}).",
        *(record.method for record in records if record),
        _enrichment(study),
        study.extrapolation.method * predicts,
        study.evaluation.method or "They were not validated against measured combinations." * predicts,
        study.embedding.method if study.embedding else "",
        _quality(study.quality),
    ]


def _quality(quality: Quality) -> str:
    ran, failed = len(quality.measures) - len(quality.having(NOT_RUN)), quality.having(FAIL)
    outcome = f"these failed: {named(failed)}" if failed else "none failed"
    return f"Of the {counted(ran, 'check')} of quality that could run, {outcome}." * bool(ran)


def _enrichment(study: Study) -> str:
    if not (study.tested_sets and study.programs.names):
        return ""
    genes = "genes that rise and fall most with each program"
    genes = f"Of the {genes}, those that its members changed" if study.tested else f"The {genes}"
    return (
        f"{genes} were tested against {counted(len(study.tested_sets), 'gene set')} by one-sided "
        "hypergeometric tests, with the programs' genes as the background and Benjamini-Hochberg control at "
        f"{ENRICHMENT_FDR}."
    ) + bool(study.pathways) * (
        f" A program was named after its most significant set that holds {NAMING_GENES} or more of them."
    )
