"""The largest screen that is accepted."""

from crl_core.errors import InputError

# Replogle et al. 2022 has 2 million cells and 10,000 targets, and a human and mouse reference together
# about 120,000 genes. Past these limits the per-cell tables, which are held whole, outgrow a workstation.
LIMITS = {"cells": 30_000_000, "genes": 250_000, "perturbations": 100_000}
REMEDIES = {
    "cells": "Write a file with part of the screen, or use the filtered matrix if this is the raw one.",
    "genes": "Rows must be cells and columns genes: transpose the matrix, or keep only the genes.",
    "perturbations": "Name the column of targets with --perturbation, or map guides to them with --mapping.",
}


def check_size(what: str, **sizes: int) -> None:
    """Refuse `what` if its `cells`, `genes` or `perturbations` are over the limit."""
    for kind, size in sizes.items():
        if size > LIMITS[kind]:
            raise InputError(f"{what} has {size:,} {kind}; the limit is {LIMITS[kind]:,}. {REMEDIES[kind]}")
