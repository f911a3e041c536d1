"""A BrainIO assembly: a netCDF array of presentation x neuroid [x time_bin], read a block at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from calcarine import DataError

AXES = ("presentation", "neuroid")
TIME = "time_bin"
BLOCK_VALUES = 2**19


@contextmanager
def open_assembly(path: Path) -> Iterator["Assembly"]:
    if not path.is_file():
        raise DataError(f"The assembly {path} does not exist.") from FileNotFoundError(path)
    try:
        with xr.open_dataset(path, engine="netcdf4", cache=False, decode_times=False, decode_timedelta=False) as file:
            yield Assembly(path, file)
    except (OSError, RuntimeError) as error:
        raise DataError(f"{path} is not a readable netCDF file: {getattr(error, 'strerror', error)}.") from error


class Assembly:
    def __init__(self, path: Path, file: xr.Dataset) -> None:
        self.path, self.file = path, file
        if len(file.data_vars) != 1:
            raise DataError(f"{path} has the data variables {list(file.data_vars)}, but an assembly has exactly one.")
        self.data = file.variables[next(iter(file.data_vars))]
        if set(self.data.dims) - {TIME} != set(AXES) or not self.data.size or self.data.dtype.kind not in "biuf":
            raise DataError(
                f"{path} holds {self.data.dtype} along {dict(self.data.sizes)}. "
                "A neural assembly holds numbers along presentation, neuroid and optionally time_bin."
            )

    def labels(self, axis: str) -> pd.DataFrame:
        """An axis's coordinates in the file's order, then any scalar ones, which selecting in xarray leaves."""
        variables = self.file.variables.items()
        columns = {name: _plain(at.values) for dims in ((axis,), ()) for name, at in variables if at.dims == dims}
        return pd.DataFrame(columns, index=range(self.data.sizes.get(axis, 1)))

    def bins_in(self, window: tuple[float, float] | None) -> np.ndarray:
        """The time bins that make up a window exactly."""
        times = self.labels(TIME)
        has_edges = {"time_bin_start", "time_bin_end"} <= set(times)
        if window is None and len(times) == 1:
            return np.array([0])
        if not has_edges:
            raise DataError(f"{self.path} has no time_bin_start and time_bin_end, so no window can be taken from it.")
        starts, ends = (times[name].to_numpy(float) for name in ("time_bin_start", "time_bin_end"))
        edges = [f"[{start:g}, {end:g}]" for start, end in zip(starts, ends, strict=True)]
        held = f"{self.path} has the time bins {', '.join(edges if len(edges) < 9 else [*edges[:3], '...', edges[-1]])}"
        if window is None:
            raise DataError(f"{held}. Choose which to average with `window: [START, END]`.")

        from_start, to_end = np.isclose(starts, window[0]), np.isclose(ends, window[1])
        if (from_start & to_end).any():
            return np.flatnonzero(from_start & to_end)[:1]
        bins = np.flatnonzero((from_start | (starts > window[0])) & (to_end | (ends < window[1])))
        if len(bins):
            tiling = np.linspace(*window, len(bins) + 1)
            if np.allclose(np.sort(starts[bins]), tiling[:-1]) and np.allclose(np.sort(ends[bins]), tiling[1:]):
                return bins
        raise DataError(f"{held}. The window [{window[0]:g}, {window[1]:g}] is not one bin or a run of equal ones.")

    def responses(self, units: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """(presentation, unit): the mean over `bins`, skipping NaN, for the neuroids where `units` is true."""
        means = np.empty((self.data.sizes["presentation"], units.sum()))
        column = np.cumsum(units) - 1
        span = slice(bins.min(), bins.max() + 1)
        for rows, neuroids in self._blocks(span.stop - span.start):
            if not (kept := units[neuroids]).any():
                continue
            block = self.data.isel({"presentation": rows, "neuroid": neuroids, TIME: span}, missing_dims="ignore")
            values = np.atleast_3d(block.load().transpose(*AXES, ...).values)[:, kept][..., bins - span.start]
            with np.errstate(invalid="ignore"):
                means[rows, column[neuroids][kept]] = np.nansum(values, 2, np.float64) / (~np.isnan(values)).sum(2)
        return means

    def _blocks(self, depth: int) -> Iterator[tuple[slice, ...]]:
        """Slices of presentations and neuroids that follow the file's chunks, so that each is unpacked once."""
        sizes = self.data.sizes
        steps = dict(zip(self.data.dims, self.data.encoding.get("chunksizes") or (1, 1, 1), strict=False))
        for axis in reversed(self.data.dims):
            if axis != TIME:
                room = BLOCK_VALUES // (depth * steps["presentation"] * steps["neuroid"])
                steps[axis] = min(sizes[axis], steps[axis] * max(1, room))
        return product(*([slice(at, at + steps[axis]) for at in range(0, sizes[axis], steps[axis])] for axis in AXES))


def _plain(values: np.ndarray) -> object:
    """Python values, with text for the bytes that older writers store."""
    return (np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values).tolist()
