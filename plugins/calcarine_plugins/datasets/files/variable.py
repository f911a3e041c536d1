"""One variable of an array file, left on disk until it is sliced."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from calcarine import CalcarineError, DataError
from calcarine.data.axes import check_size

Index = tuple[slice, ...]


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except CalcarineError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise DataError(f"Cannot read {what}: {getattr(error, 'strerror', None) or error}") from error


@dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple[int, ...]
    kind: str  # "numbers", "text", or "opaque" for what might hold either but cannot be read
    fetch: Callable[[Index], Any]
    axis_names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, name: str, array: Any, axis_names: tuple[str, ...] | None = None) -> "Variable":
        return cls(name, tuple(array.shape), kind_of(array.dtype), array.__getitem__, axis_names)

    @classmethod
    def opaque(cls, name: str, why: str) -> "Variable":
        def refuse(_: Index) -> None:
            raise DataError(f"{name!r} {why}")

        return cls(name, (), "opaque", refuse)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        """MATLAB has no arrays of one axis, only rows and columns."""
        return self.kind != "opaque" and self.size == max(self.shape, default=0)

    def __getitem__(self, index: Index) -> np.ndarray:
        check_size([len(range(size)[part]) for size, part in zip(self.shape, index, strict=True)], repr(self.name))
        with reading(repr(self.name)):
            return np.asarray(self.fetch(index))

    def read(self) -> np.ndarray:
        return self[(slice(None),) * len(self.shape)]


def kind_of(dtype: np.dtype) -> str:
    return "text" if dtype.kind in "OSU" else "numbers"
