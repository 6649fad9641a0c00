"""Which matrix of a file to use, and whether it holds counts, logarithms, measurements or pixels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from crl_core.arrays import Block, Mask, Matrix
from crl_core.errors import InputError
from crl_core.preprocessing.assay import FEWEST_ZEROS
from crl_core.preprocessing.normalisation import LARGEST_LOG, Scale, dense
from crl_core.wording import flag, listed
from crlflow.data.readers.column_names import among, usual_names
from crlflow.data.readers.pixels import BYTE, UNIT, main_matrix, own_range, scaled
from crlflow.data.readers.rows import SAMPLE_VALUES
from crlflow.data.readers.source import MAIN, RAW, Source, Values, find_layer
from crlflow.data.vocabulary import WHOLE, Logs, PixelRange

# What the rows of a matrix are.
RowKind = Literal["cells", "samples", "conditions"]
CELLS: RowKind = "cells"
SAMPLES: RowKind = "samples"
SUMMARY: RowKind = "conditions"
# log2 of a million: no logarithm of expression is larger, even of counts per million.
LOG_CEILING = 20.0
# log2 of the counts of an abundant gene in a deep library.
SAMPLE_LOG_CEILING = 26.0
# The median count of the genes that are seen is 1 to 3 in droplets, and 10 or more in bulk libraries.
FEWEST_IN_A_SAMPLE = 6
# Even targeted panels have a median of a few molecules a gene.
HIGHEST_MEDIAN_COUNT = 100
# Instruments have tens or hundreds of channels. A wider matrix with negative values is corrected expression.
MOST_CHANNELS = 1000
COUNT_LAYERS = usual_names(
    "counts rawcounts countsraw count umi umis umicounts raw xcounts rnacounts countsrna"
)
# Layers that hold a part of the counts, or something else altogether.
OTHER_LAYERS = usual_names("spliced unspliced ambiguous variance")

# What values can look like: the scale that this settles, if any; the evidence; what --scale may say.
LOOKS: dict[str, tuple[Scale | None, str, tuple[Scale, ...]]] = {
    "counts": ("counts", "whole numbers, none negative", ("counts", "continuous")),
    "log": ("log", f"fractions from 0 to at most {LOG_CEILING:.0f}, with zeros", ("log", "continuous")),
    "signed": ("continuous", "real numbers of both signs", ("continuous",)),
    "readings": (
        "continuous",
        "fractions too large for logarithms, with hardly a zero",
        ("continuous", "counts"),
    ),
    "large": (
        None,
        "whole numbers, but large and hardly ever zero, unlike counts in cells",
        ("continuous", "counts"),
    ),
    "small": (None, "small positive fractions with hardly a zero", ("log", "continuous")),
    "unlogged": (
        None,
        "fractions that are not logarithms, like normalised or corrected counts",
        ("counts", "continuous"),
    ),
    "scaled": (None, "scaled gene by gene, with negative values", ("continuous",)),
    "corrected": (None, "of both signs, like corrected expression or faulty counts", ("continuous",)),
    "binary": (None, "only zeros and ones", ("counts", "continuous")),
    "effects": ("log", "one row a condition, in the range of logarithms", ("log", "continuous")),
    "sample logs": ("log", "a few samples a condition, in the range of logarithms", ("log", "continuous")),
    "abundances": (
        None,
        "fractions too large for logarithms, like TPM or estimated counts",
        ("counts", "continuous"),
    ),
    "means": (None, "one row a condition, too large for logarithms", ("continuous",)),
}
MEANINGS = {
    "counts": "they are counts",
    "log": "they are log-normalised expression",
    "continuous": "they are measurements whose differences, and not ratios, matter",
}
# Normalising gives every cell one total, up to rounding. Undone in another base, the totals differ far more.
EQUAL_TOTALS = 0.005
BASES = (np.e, 2.0, 10.0)
# Counts up to this one show the base. Larger ones are blurred when a table keeps only a few decimals.
SMALL_COUNT = 6
# A cell whose smallest count is not 1 is recovered only up to a factor; this share must be whole.
RECOVERED_SHARE = 0.9


@dataclass(frozen=True)
class Choice:
    """The matrix to read and its scale, each with its reason."""

    name: str
    values: Values
    reason: str
    scale: Scale
    scale_reason: str


def choose_matrix(
    matrices: dict[str, Values], keep: Mask, layer: str | None, scale: Scale | None, rows: RowKind
) -> Choice:
    """Take the matrix that --layer names, or else the one nearest to raw counts that suits --scale."""
    if layer is not None:
        names, reason = [find_layer(matrices, layer)], "named by --layer"
    elif MAIN in matrices and (rows == SUMMARY or scale == "continuous"):
        names, reason = [MAIN], "the main matrix"
    else:
        usable = [name for name in matrices if not among([name], OTHER_LAYERS)] or list(matrices)
        names = list(dict.fromkeys(among(usable, COUNT_LAYERS) + usable))
        reason = "the only matrix" if len(matrices) == 1 else ""
    looks: dict[str, str] = {}
    for name in names:
        looks[name] = look(matrices[name].rows.sample(keep), rows)
        if looks[name] == "counts" and scale != "log" and _is_usual(name):
            break
    name = _best(looks, scale)
    if not reason:
        passed = [
            f"{other} is {LOOKS[looks[other]][1]}"
            for other in (MAIN, RAW)
            if other in looks and other != name
        ]
        reason = "; ".join([f"the best of {listed(matrices)}, which puts counts before logarithms", *passed])
    chosen = _settle(name, looks[name], scale, list(matrices))
    evidence = LOOKS[looks[name]][1]
    return Choice(
        name, matrices[name], reason, chosen, f"given by --scale; {evidence}" if scale else evidence
    )


def choose_pixels(
    sources: list[Source], layer: str | None, scale: Scale | None
) -> tuple[list[Choice], PixelRange]:
    """Each lane's pixels in 0..1, and the range that new images of the same kind are to be scaled by.

    Bytes and fractions have ranges of their own. Lanes of any other kind share one, so that they compare.
    """
    if scale not in (None, "continuous"):
        raise InputError(f"--scale {scale} does not fit images, whose pixels are continuous. Leave it out.")
    names = [find_layer(source.matrices, layer) if layer else main_matrix(source) for source in sources]
    ranges = [own_range(source, name) for source, name in zip(sources, names, strict=True)]
    others = [found for found in ranges if found not in (UNIT, BYTE)]
    shared = (min(low for low, _ in others), max(high for _, high in others)) if others else ranges[0]
    choices = []
    for source, name, found in zip(sources, names, ranges, strict=True):
        (low, high), values = found if found in (UNIT, BYTE) else shared, source.matrices[name]
        rows = values.rows if (low, high) == UNIT else scaled(values.rows, low, high)
        reason = f"pixels, with {low:g} read as 0 and {high:g} as 1"
        chosen = "named by --layer" if layer else "the images"
        choices.append(Choice(name, Values(rows, values.var), chosen, "continuous", reason))
    return choices, shared


def look(sample: Block, rows: RowKind = CELLS) -> str:
    """The key of `LOOKS` that describes a sample of values. Missing values are left for the full pass."""
    values = _compact(sample)
    if rows == SUMMARY:
        return "effects" if np.abs(values).max(initial=0) <= LOG_CEILING else "means"
    if rows == SAMPLES:
        if values.min(initial=0) >= 0 and not (values % 1).any():
            return "counts"
        if np.abs(values).max() <= SAMPLE_LOG_CEILING:
            return "sample logs"
        return "abundances" if values.min() >= 0 else "signed"
    has_zeros = values.size == 0 or np.mean(values == 0) >= FEWEST_ZEROS
    if values.min(initial=0) < 0:
        if _is_scaled(values):
            return "scaled"
        return "corrected" if has_zeros or values.shape[1] > MOST_CHANNELS else "signed"
    fractional = values != np.rint(values)
    if values.max(initial=0) == 1 and not fractional.any():
        return "binary"
    # A few fractions among counts are a fault, which the full pass finds and names.
    whole_rows, whole_genes = ~fractional.any(axis=1), ~fractional.any(axis=0)
    counted = values.max(axis=1, initial=0) > 2
    if not fractional.any() or (
        has_zeros and (whole_genes.mean() > 0.5 or (whole_rows & counted).mean() > 0.1)
    ):
        return "counts" if has_zeros or np.median(values) <= HIGHEST_MEDIAN_COUNT else "large"
    if not has_zeros:
        return "small" if values.max() <= LOG_CEILING else "readings"
    return "log" if values.max() <= LOG_CEILING and not _is_unlogged(values) else "unlogged"


def are_cells(sample: Block, scale: Scale) -> bool:
    """Whether expression is as sparse as in single cells, where a gene that is seen has few molecules."""
    values = _compact(sample)
    if scale == "counts":
        return bool(np.mean(values[values > 0] < FEWEST_IN_A_SAMPLE) > 0.5)
    return scale == "log" and values.min(initial=0) >= 0 and bool(np.mean(values == 0) > 0.5)


def sample_logs(sample: Block) -> Logs:
    """What lies behind the logarithms of bulk samples. Where they show no base it is 2, as is customary."""
    values = dense(sample)
    found = read_logs(values) if values.min() >= 0 else Logs()
    return found if found.undone else Logs(2.0)


def _compact(sample: Block) -> Matrix:
    """A sample as a small dense array, without the cells and genes of which it shows nothing."""
    if not isinstance(sample, np.ndarray):
        sample = sample[:, np.flatnonzero(np.bincount(sample.indices))]
    values = dense(sample[:: max(1, sample.shape[0] * sample.shape[1] // (4 * SAMPLE_VALUES))])
    values = np.where(np.isfinite(values), values, 0)
    return values[values.any(axis=1)].compress(values.any(axis=0), axis=1)


def _is_scaled(values: Matrix) -> bool:
    """Whether the genes look standardised, or each repeats its lowest value, which is what a zero became."""
    tied = np.median(np.mean(values == values.min(axis=0), axis=0)) > max(0.05, 2 / len(values))
    centred = np.mean(np.abs(values.mean(axis=0)) < 0.3) > 0.9
    return bool(
        tied or (centred and np.mean(np.abs(values.std(axis=0) - 1) < 0.2) > 0.7 and values.shape[1] > 20)
    )


def _is_unlogged(values: Matrix) -> bool:
    """Whether cells have one total, or values that are whole multiples of their smallest."""
    totals = values.sum(axis=1)
    if len(totals) > 10 and totals.std() < EQUAL_TOTALS * totals.mean():
        return True
    steps = values / np.where(values > 0, values, np.inf).min(axis=1, keepdims=True)
    telling = steps.max(axis=1) > 1.01
    return bool(telling.any() and np.mean((np.abs(steps - np.rint(steps)) < 1e-3).all(axis=1)[telling]) > 0.5)


def _is_usual(name: str) -> bool:
    return name in (MAIN, RAW) or bool(among([name], COUNT_LAYERS))


def _best(looks: dict[str, str], scale: Scale | None) -> str:
    """The first usual matrix on the best scale. A layer of another name could be anything, such as bins."""
    logs = [name for name, kind in looks.items() if kind == "log" and _is_usual(name)]
    for wanted in [scale] if scale else ["counts", "log"]:
        fitting = [name for name, kind in looks.items() if LOOKS[kind][0] == wanted]
        usual = [name for name in fitting if _is_usual(name)]
        if len(fitting) > 1 and not usual:
            raise InputError(
                f"The layers {listed(fitting)} all look like {wanted} values. Name one with --layer."
            )
        if fitting and not usual and logs and scale is None:
            raise InputError(
                f"{logs[0]} holds logarithms, and the layer {fitting[0]!r} whole numbers. Give "
                f"{flag('layer', fitting[0])} if those are the raw counts, or else {flag('layer', logs[0])}."
            )
        if fitting:
            return (usual or fitting)[0]
    return MAIN if MAIN in looks else next(iter(looks))


def _settle(name: str, kind: str, scale: Scale | None, names: list[str]) -> Scale:
    judged, evidence, allowed = LOOKS[kind]
    if (chosen := scale or judged) is not None and chosen in allowed:
        return chosen
    problem = (
        f"--scale {scale} does not fit the values in {name}" if scale else f"Cannot tell the scale of {name}"
    )
    options = ", or ".join(f"--scale {option} if {MEANINGS[option]}" for option in allowed)
    elsewhere = f" (--layer chooses among {listed(names)})" if len(names) > 1 else ""
    needed = f"Counts or log-normalised values are needed: supply those{elsewhere}, or give"
    remedy = {
        "scaled": needed,
        "corrected": needed,
        "unlogged": f"Supply the raw counts if you have them{elsewhere}, or give",
        "abundances": "Supply raw counts or, of TPM and the like, log2(value + 1). Or give",
        "means": "Supply means of log-normalised values, or give",
    }.get(kind, "Give")
    raise InputError(f"{problem}: they are {evidence}. {remedy} {options}.")


def read_logs(sample: Matrix) -> Logs:
    """What lies behind a sample of log-normalised cells. Where it shows no base, that is the natural one."""
    sample = sample[(sample > 0).any(axis=1) & np.isfinite(sample).all(axis=1)].astype(float)
    if not len(sample):
        return Logs()
    linear = {base: np.expm1(np.minimum(sample * np.log(base), LARGEST_LOG)) for base in BASES}
    misses = {base: _misses(values) for base, values in linear.items()}
    base = min(misses, key=lambda base: np.median(misses[base]))
    if np.mean(misses[base] < WHOLE) > RECOVERED_SHARE:
        return Logs(base, counted=True)
    spread = {base: values.sum(axis=1).std() / values.sum(axis=1).mean() for base, values in linear.items()}
    base = min(spread, key=lambda base: spread[base])
    return Logs(base, totalled=True) if spread[base] < EQUAL_TOTALS else Logs()


def _misses(linear: Matrix) -> Matrix:
    """For each cell with small multiples of its least value, their mean distance from whole numbers."""
    counts = linear / np.where(linear > 0, linear, np.inf).min(axis=1, keepdims=True)
    small = (counts > 1) & (counts < SMALL_COUNT + 0.5)
    distance = np.sum(np.abs(counts - np.maximum(np.rint(counts), 2)), axis=1, where=small)
    shown = small.any(axis=1)
    return distance[shown] / small.sum(axis=1)[shown] if shown.any() else np.ones(1)
