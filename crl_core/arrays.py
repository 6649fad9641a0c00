"""Names for arrays, by what they hold."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Vector: TypeAlias = NDArray[Any]  # floats, one axis
Matrix: TypeAlias = NDArray[Any]  # floats, two axes
Stack: TypeAlias = NDArray[Any]  # floats, a leading axis over matrices
Index: TypeAlias = NDArray[Any]  # integers
Mask: TypeAlias = NDArray[Any]  # booleans
Block: TypeAlias = Any  # (cells, genes), dense or CSR
