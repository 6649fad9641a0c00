"""Rows in blocks, for work that must not hold, or is quicker without, a whole matrix."""


def pieces(length: int, step: int) -> list[slice]:
    """Consecutive slices of `step` rows, or of one if `step` is less."""
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def moved(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)
