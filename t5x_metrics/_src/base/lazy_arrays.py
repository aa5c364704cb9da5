"""Arrays that stay in their files until a part of them is needed."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Box = tuple[slice, ...]  # A start and a stop on each axis.


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """NumPy's functions read all of it. `T`, `astype` and `stack` read nothing.

    Attributes:
      read: returns a new array with the values in a box.
      sources: the arrays that it is made of. One that is stored as it is has none.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Box], np.ndarray]
    sources: tuple["Array", ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "LazyArray":
        return LazyArray(self.shape[::-1], self.dtype, lambda box: self.read(box[::-1]).T, (self,))

    def astype(self, dtype: Any) -> "LazyArray":
        def read(box: Box) -> np.ndarray:
            return self.read(box).astype(dtype, copy=False)

        return LazyArray(self.shape, np.dtype(dtype), read, (self,))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(tuple(slice(0, size) for size in self.shape)), dtype)

    @functools.cached_property
    def checksum(self) -> int:
        if len(self.sources) == 1:
            return checksum_of(self.sources[0])
        if self.sources:
            return zlib.crc32(repr([checksum_of(source) for source in self.sources]).encode())
        return checksum_of(np.asarray(self))


Array = np.ndarray | LazyArray


def checksum_of(array: Array) -> int:
    """The CRC-32 of the bytes as they are stored, so that nothing is transposed for it."""
    if isinstance(array, LazyArray):
        return array.checksum
    return zlib.crc32(np.ravel(array, order="K").view(np.uint8).data)


def stack(arrays: Sequence[Array]) -> Array:
    """As `np.stack`, but lazy if the arrays are."""
    lazy = [array for array in arrays if isinstance(array, LazyArray)]
    if len(lazy) < len(arrays):
        return np.stack([np.asarray(array) for array in arrays])
    shapes, dtypes = {array.shape for array in lazy}, {array.dtype for array in lazy}
    if len(shapes) != 1:
        raise ValueError(f"Tensors that should be alike have the shapes {sorted(shapes)}.")
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def read(box: Box) -> np.ndarray:
        stacked = np.empty([part.stop - part.start for part in box], dtype)
        for index, array in enumerate(lazy[box[0]]):
            stacked[index] = array.read(box[1:])
        return stacked

    return LazyArray((len(lazy), *shapes.pop()), dtype, read, tuple(lazy))
