"""What a paper's methods say of the input."""

from collections.abc import Iterator

from crl_core.layout import CONTROL
from crl_core.wording import counted, joined, listed
from crlflow.data.labels.conditions import NO_LABELS
from crlflow.data.labels.guide_umis import RULE
from crlflow.data.readers.pixels import describe
from crlflow.data.vocabulary import NOT_TAKEN, Receipt

SCALE_PHRASES = {"counts": "counts", "log": "log-normalised values", "continuous": "continuous measurements"}
# Each control guide may have a label of its own.
NAMED_CONTROLS = 3
# What the methods call the roles of `Receipt.columns`.
ROLES = {
    "perturbation": "perturbations",
    "guide": "guides",
    "context": "contexts",
    "replicate": "biological replicates",
    "batch": "batches",
    "samples": "further groups of cells",
    "depth": "sequencing depth",
}


def method(receipt: Receipt, covariates: list[str]) -> str:
    rows, values = receipt.rows, SCALE_PHRASES[receipt.scale]
    kind = "variables" if receipt.scale == "continuous" else "genes"
    text = f"The input held {values} of {receipt.n_genes:,} {kind} in {receipt.n_cells:,} {rows}."
    if receipt.image:
        text = f"The input held {receipt.n_cells:,} images of {describe(receipt.image)}, scaled to 0..1."
    dropped = dict(receipt.dropped_cells)
    if receipt.where:
        text += f" Only the {receipt.n_cells - dropped.pop(NOT_TAKEN, 0):,} with {receipt.where} were taken."
    if RULE in receipt.notes:
        text += f" {RULE}"
    if dropped:
        reasons = "; ".join(f"{reason}: {count:,}" for reason, count in dropped.items())
        text += f" Of these {rows}, {receipt.n_read:,} were read ({reasons})."
    return " ".join([text, *_design(receipt, covariates)])


def _design(receipt: Receipt, covariates: list[str]) -> Iterator[str]:
    """The columns that were used, and the controls' labels."""
    columns = {ROLES[role]: source for role, source in receipt.columns.items() if role in ROLES}
    is_labelled = receipt.columns["perturbation"] != NO_LABELS
    if not is_labelled:
        del columns["perturbations"]
    columns |= {"covariates": ", ".join(covariates)} if covariates else {}
    if columns:
        sources = [f"“{source}” for the {role}" for role, source in columns.items()]
        yield f"The columns used were {joined(sources, 'and')}."
    if is_labelled and receipt.controls:
        yield f"The controls were labelled {listed(receipt.controls, NAMED_CONTROLS)}."
    if is_labelled and (others := len(receipt.conditions.keys() - {CONTROL})):
        yield f"There {'was' if others == 1 else 'were'} {counted(others, 'perturbed condition')}."
