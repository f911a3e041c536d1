"""Open any array file as named variables. Nothing is unpickled."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py
import netCDF4
import numpy as np
import xarray as xr

from calcarine import DataError
from calcarine.data.axes import check_size
from calcarine.data.roles import has_role
from calcarine_plugins.datasets.files.matlab import classic_variables, hdf5_variable
from calcarine_plugins.datasets.files.variable import Index, Variable, kind_of, reading

PICKLED = "holds pickled Python objects, which are never loaded. Save numbers as floats, and text with .astype(str)."


@contextmanager
def naming(path: Path, *others: Path | None) -> Iterator[None]:
    """Put the files' names before any error that lacks them."""
    try:
        yield
    except DataError as error:
        if str(path) in str(error):
            raise
        raise DataError(f"{' with '.join(str(at) for at in (path, *others) if at)}: {error}") from error


@contextmanager
def open_variables(path: Path) -> Iterator[dict[str, Variable]]:
    if path.suffix.lower() not in READERS:
        raise DataError(f"{path} is in no known format. Arrays go in {', '.join(READERS)}; tables in .csv or .tsv.")
    with ExitStack() as files:
        with naming(path), reading(str(path)):
            variables = {at.name: at for at in READERS[path.suffix.lower()](path, files)}
        yield variables


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _npy(path: Path, _: ExitStack) -> Iterator[Variable]:
    with path.open("rb") as file:
        if _npy_header(file)[1].hasobject:
            raise DataError(f"{path} {PICKLED}")
    yield Variable.of("array", np.load(path, mmap_mode="r", allow_pickle=False))


def _npz(path: Path, files: ExitStack) -> Iterator[Variable]:
    archive = files.enter_context(zipfile.ZipFile(path))

    def fetch(member: str, shape: tuple[int, ...], index: Index) -> np.ndarray:
        check_size(shape, "An array of an npz file is read whole, and this")
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)[index]

    for member in archive.namelist():
        with archive.open(member) as file:
            shape, dtype = _npy_header(file)
        name = member.removesuffix(".npy")
        if dtype.hasobject:
            yield Variable.opaque(name, PICKLED)
        else:
            yield Variable(name, shape, kind_of(dtype), partial(fetch, member, shape))


def _hdf5(path: Path, files: ExitStack) -> Iterator[Variable]:
    with path.open("rb") as start:
        is_matlab = start.read(6) == b"MATLAB"
    file = files.enter_context(h5py.File(path, "r"))
    if "_NCProperties" in file.attrs:  # netCDF under another suffix: its axes have names, and its values a scale
        yield from _netcdf(path, files)
        return
    for top in file:
        if top.startswith("#") or not isinstance(file.get(top, getlink=True), h5py.HardLink):
            continue  # MATLAB keeps the contents of cells under #refs#
        names = [top]
        if isinstance(file[top], h5py.Group):
            file[top].visit(lambda name, names=names: names.append(f"{names[0]}/{name}"))
        for name in names:
            item = file[name]
            if not isinstance(item, h5py.Dataset) or item.shape is None:
                continue
            if "MATLAB_sparse" in item.parent.attrs:
                yield Variable.opaque(item.parent.name[1:], "is a sparse matrix. Save it with full().")
            elif is_matlab or "MATLAB_class" in item.attrs:
                yield hdf5_variable(name.replace("/", "."), item)
            else:
                yield Variable.of(name, item)
                yield from _id_attributes(item)
    yield from _id_attributes(file)


def _id_attributes(holder: h5py.HLObject) -> Iterator[Variable]:
    for name, values in holder.attrs.items():
        if np.ndim(values) == 1 and any(has_role(name, role) for role in ("stimulus", "id", "file")):
            yield Variable.of(name, np.asarray(values.tolist()))


def _mat(path: Path, files: ExitStack) -> Iterator[Variable]:
    return _hdf5(path, files) if h5py.is_hdf5(path) else classic_variables(path)


def _netcdf(path: Path, files: ExitStack) -> Iterator[Variable]:
    undecoded: dict[str, Any] = {"decode_times": False, "decode_timedelta": False}
    raw = files.enter_context(xr.open_dataset(path, engine="netcdf4", mask_and_scale=False, cache=False, **undecoded))
    for variable in raw.data_vars.values():
        # What was never written holds a default such as 9.97e36, which xarray masks only when the file names it.
        fill = netCDF4.default_fillvals.get(variable.dtype.str[1:])
        if fill and variable.ndim > 1 and variable.dtype.itemsize > 1 and "missing_value" not in variable.attrs:
            variable.attrs.setdefault("_FillValue", variable.dtype.type(fill))
    dataset = xr.decode_cf(raw, concat_characters=False, **undecoded)
    for name, array in dataset.variables.items():
        yield Variable.of(str(name), array, tuple(map(str, array.dims)))


READERS = {".npy": _npy, ".npz": _npz, ".mat": _mat, ".h5": _hdf5, ".hdf5": _hdf5, ".nc": _netcdf, ".nc4": _netcdf}
