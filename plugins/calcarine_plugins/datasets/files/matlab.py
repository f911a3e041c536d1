"""The variables of a MATLAB file, with the axes that MATLAB shows. A struct's fields are `struct.field`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io

from calcarine.data.axes import check_size
from calcarine_plugins.datasets.files.variable import Variable

NUMERIC = {"double", "single", "logical"} | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
ADVICE = "Save numbers as one full array, padded with NaN, and text as a cellstr."


def _unreadable(name: str, kind: str) -> Variable:
    return Variable.opaque(name, f"is a MATLAB {kind}, which cannot be read. {ADVICE}")


def classic_variables(path: Path) -> Iterator[Variable]:
    """Versions 4 to 7."""
    for name, shape, _ in scipy.io.whosmat(path):
        check_size(shape, repr(name))
    for name, value in scipy.io.loadmat(path).items():
        if not name.startswith("__"):
            yield from _classic(name, value)


def _classic(name: str, value: Any) -> Iterator[Variable]:
    if type(value) is not np.ndarray:
        yield _unreadable(name, "string, table, sparse matrix or object")
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _classic(f"{name}.{field}", value[field].item())
    elif value.dtype.names:
        yield _unreadable(name, "struct array")
    elif value.dtype.kind == "U":
        yield Variable.of(name, np.char.rstrip(value))  # the rows of a char matrix are padded
    elif value.dtype != object:
        yield Variable.of(name, value)
    elif all(type(cell) is np.ndarray and cell.dtype.kind == "U" and cell.size <= 1 for cell in value.flat):
        yield Variable.of(name, np.array(["".join(cell.flat) for cell in value.flat], str).reshape(value.shape))
    else:
        yield _unreadable(name, "cell array that holds more than text")


def hdf5_variable(name: str, dataset: h5py.Dataset) -> Variable:
    """Version 7.3. MATLAB stores columns first, so HDF5 sees the axes reversed."""
    kind, shape = _class_of(dataset), dataset.shape[::-1]
    if dataset.attrs.get("MATLAB_empty"):
        return Variable.of(name, np.empty(0))
    if kind in NUMERIC:
        return Variable(name, shape, "numbers", lambda index: dataset[index[::-1]].T)
    if kind == "char":
        return Variable(name, shape[:1], "text", lambda index: np.array(_lines(dataset))[index])
    if kind == "cell" and dataset.size and _class_of(dataset.file[dataset[(0,) * dataset.ndim]]) == "char":

        def texts(index: tuple[slice, ...]) -> np.ndarray:
            cells = dataset[index[::-1]].T
            return np.array(["".join(_lines(dataset.file[cell])) for cell in cells.flat]).reshape(cells.shape)

        return Variable(name, shape, "text", texts)
    return _unreadable(name, "cell array that holds more than text" if kind == "cell" else kind)


def _class_of(dataset: h5py.Dataset) -> str:
    default = "struct array" if dataset.dtype == object else "double"
    kind = dataset.attrs.get("MATLAB_class", default)
    return kind.decode() if isinstance(kind, bytes) else str(kind)


def _lines(chars: h5py.Dataset) -> list[str]:
    if chars.attrs.get("MATLAB_empty"):
        return [""]
    if _class_of(chars) != "char":
        raise ValueError(f"it mixes text and numbers. {ADVICE}")
    check_size(chars.shape, repr(chars.name))
    return [row.astype("<u2").tobytes().decode("utf-16-le").rstrip() for row in chars[()].T]
