"""Matrices in blocks of rows, so that the same code serves arrays and what is too large to hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from crl_core.arrays import Block, Index, Matrix

Item = TypeVar("Item")
Result = TypeVar("Result")
# `map`, given also the name under which finished items are reported. It may work in parallel.
FanOut: TypeAlias = Callable[[Callable[[Any], Any], Iterable[Any], str | None], list[Any]]
# For each consecutive part of a chunk, its rows of several matrices.
Parts: TypeAlias = Callable[..., Iterable[Sequence[Matrix]]]

# At most 64 MB of float32 when dense.
HELD_VALUES = 2**24
# Enough tasks to keep a few dozen workers busy, and few enough that each is worth sending.
MOST_TASKS = 64


class Chunked(Protocol):
    """A matrix that is read a chunk of rows at a time, or in chosen rows."""

    @property
    def shape(self) -> tuple[int, int]: ...
    def slices(self) -> list[slice]: ...
    def read(self, rows: slice) -> Block: ...
    def take(self, rows: Index) -> Block: ...


class Source(Chunked, Protocol):
    """A screen's own matrix, which can be streamed, and cut into parts for workers."""

    def chunks(self) -> Iterator[tuple[slice, Block]]: ...
    def of(self, rows: slice | Index) -> Source: ...


class Writable(Chunked, Protocol):
    def write(self, rows: slice, block: Block) -> None: ...


class Sink(Protocol):
    """Somewhere to put new matrices of float32."""

    def matrix(self, name: str, shape: tuple[int, int], *, chunk_rows: int | None = None) -> Writable: ...


class Store(Protocol):
    """Where they are found afterwards."""

    def matrix(self, name: str) -> Chunked: ...


@dataclass(frozen=True)
class Held:
    """A matrix in memory, as a `Source` or a `Writable`."""

    values: Block

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    def slices(self) -> list[slice]:
        return pieces(self.shape[0], HELD_VALUES // max(self.shape[1], 1))

    def read(self, rows: slice | Index) -> Block:
        return self.values[rows]

    take = read

    def chunks(self) -> Iterator[tuple[slice, Block]]:
        return ((rows, self.values[rows]) for rows in self.slices())

    def of(self, rows: slice | Index) -> Held:
        return Held(self.values[rows])

    def write(self, rows: slice, block: Block) -> None:
        self.values[rows] = block


@dataclass(frozen=True)
class Memory:
    """A `Sink` and `Store` of arrays."""

    matrices: dict[str, Held] = field(default_factory=dict)

    def matrix(self, name: str, shape: tuple[int, int] | None = None, chunk_rows: int | None = None) -> Held:
        if shape:
            self.matrices[name] = Held(np.empty(shape, np.float32))
        return self.matrices[name]


@dataclass(frozen=True)
class Shelf:
    """The matrices of a `Sink` or a `Store` whose names begin with `prefix`."""

    whole: Any
    prefix: str

    def matrix(self, name: str, *shape: Any, **chunking: Any) -> Any:
        return self.whole.matrix(self.prefix + name, *shape, **chunking)


@dataclass(frozen=True)
class Subset:
    """Some `rows` of a `Chunked` matrix, which ascend, as a matrix."""

    whole: Chunked
    rows: Index

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.whole.shape[1]

    def slices(self) -> list[slice]:
        return pieces(len(self.rows), HELD_VALUES // max(self.shape[1], 1))

    def read(self, rows: slice | Index) -> Block:
        return self.whole.take(self.rows[rows])

    take = read

    def chunks(self) -> Iterator[tuple[slice, Block]]:
        return ((rows, self.read(rows)) for rows in self.slices())


def in_turn(function: Callable[[Any], Any], items: Iterable[Any], what: str | None) -> list[Any]:
    """The `FanOut` of one thread."""
    return list(map(function, items))


def in_pair(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` on two threads, for work too fine to send to a worker.

    Stages keep BLAS to one thread, so that sums have one order. Fixed items have one order too.
    """
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(function, items))


def pieces(length: int, step: int) -> list[slice]:
    """Consecutive slices of `step` rows, or of one if `step` is less."""
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def in_tasks(chunks: list[Item]) -> list[list[Item]]:
    """Neighbouring chunks together. They stay whole, so that no two tasks write to one."""
    parts = np.array_split(np.arange(len(chunks)), min(len(chunks), MOST_TASKS))
    return [chunks[part[0] : part[-1] + 1] for part in parts]


def fill(outputs: Sequence[Writable], compute: Parts, chunks: list[Any], fan_out: FanOut, what: str) -> None:
    """Write the outputs. chunks: each is its rows, and then all that a worker needs to `compute` them."""
    fan_out(partial(_fill, outputs, compute), in_tasks(chunks), what)


def _fill(outputs: Sequence[Writable], compute: Parts, chunks: list[Any]) -> None:
    for rows, *arguments in chunks:
        for output, parts in zip(outputs, zip(*compute(*arguments), strict=True), strict=True):
            output.write(rows, np.vstack(parts, dtype=np.float32))
