"""Average the time bins within a window."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calcarine.data.axes import as_numbers
from calcarine.errors import DataError

# A share of one bin. In seconds, the bin at 0.07 may be stored as 0.069999.
ROUNDING = 1e-3


def window_mean(values: Any, axis: int, times: Any, window: Sequence[float] | None) -> np.ndarray:
    """The mean over the window's bins, which are all that is read. A trial that lacks one of them is missing."""
    bins = _bins(values.shape[axis], times, window)
    chosen = values[tuple(bins if at == axis else slice(None) for at in range(len(values.shape)))]
    return as_numbers(chosen, "responses").mean(axis)


def _bins(count: int, times: Any, window: Sequence[float] | None) -> slice:
    if window is None and count == 1:
        return slice(None)
    if window is None:
        raise DataError(f"The responses have {count} time bins. Choose those to average with window: [start, stop].")
    if times is None:
        raise DataError("window needs times: the time of each bin, in the window's unit.")
    times, edges = as_numbers(times, "times").ravel(), as_numbers(window, "window's edges")
    if edges.shape != (2,) or not edges[0] < edges[1]:
        raise DataError(f"window is {edges.tolist()}, but must be [start, stop] with start before stop.")
    if len(times) != count:
        raise DataError(f"times has {len(times)} values, but the responses have {count} time bins.")
    steps = np.diff(times)
    if np.isnan(times).any() or not (steps > 0).all():
        raise DataError("times must rise from each bin to the next.")
    slack = ROUNDING * steps.min() if count > 1 else 0
    first, last = np.searchsorted(times, edges - slack).tolist()
    overshoots = count > 1 and (edges[0] <= times[0] - steps[0] + slack or edges[1] > times[-1] + steps[-1] + slack)
    if first == last or overshoots:
        raise DataError(
            f"The window from {edges[0]:g} to {edges[1]:g} {'reaches past the bins' if overshoots else 'holds no bin'}"
            f": times run from {times[0]:g} to {times[-1]:g}. Give both in the same unit."
        )
    return slice(first, last)
