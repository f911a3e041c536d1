"""Bring users' arrays to the axes and types that a recording holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calcarine.errors import DataError, suggest

RESPONSE_DIMS = ("stimulus", "repeat", "unit")


def as_numbers(values: Any, what: str) -> np.ndarray:
    """A float64 copy, with masked entries as NaN."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        array = np.ma.filled(np.ma.array(values, dtype=np.float64, copy=True), np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"The {what} are not an array of real numbers: {error}") from error
    if np.isinf(array).any():
        raise DataError(f"The {what} hold infinite values. Mark missing ones with NaN.")
    return np.asarray(array)


def arrange_responses(responses: Any, dims: Sequence[str] | None, n_stimuli: int) -> np.ndarray:
    """Responses as (stimulus, repeat, unit). Axes are never guessed."""
    array = as_numbers(responses, "responses")
    if dims is None:
        dims = getattr(responses, "dims", None) or _evident_dims(array.shape, n_stimuli)
    dims = list(dims)
    for dim in dims:
        if dim not in RESPONSE_DIMS:
            raise DataError(f"dims has the unknown axis {dim!r}. {suggest(str(dim), RESPONSE_DIMS)}")
    if len(dims) != array.ndim or len(set(dims)) != len(dims) or "stimulus" not in dims:
        raise DataError(f"dims {dims} must name each axis of the responses {array.shape} once, one of them 'stimulus'.")
    for dim in RESPONSE_DIMS:
        if dim not in dims:
            array, dims = array[..., None], [*dims, dim]
    array = np.ascontiguousarray(array.transpose([dims.index(dim) for dim in RESPONSE_DIMS]))
    if len(array) != n_stimuli:
        raise DataError(f"There are {n_stimuli} stimuli, but the responses' stimulus axis has {len(array)}.")
    return array


def _evident_dims(shape: tuple[int, ...], n_stimuli: int) -> list[str]:
    if len(shape) <= 2 and shape.count(n_stimuli) == 1:
        return ["stimulus" if size == n_stimuli else "unit" for size in shape]
    raise DataError(
        f"The axes of the responses {shape} are not evident for {n_stimuli} stimuli. "
        "Name them with dims, such as [stimulus, repeat, unit]."
    )


def arrange_rdms(rdms: Any, n_stimuli: int) -> np.ndarray:
    """RDMs as (subject, stimulus, stimulus), from square or condensed ones, with or without subjects."""
    array = as_numbers(rdms, "RDMs")
    rows, columns = np.triu_indices(n_stimuli, 1)
    if array.ndim == 3 and array.shape[:2] == (n_stimuli, n_stimuli) != array.shape[1:]:
        array = np.moveaxis(array, 2, 0)
    if array.ndim in (2, 3) and array.shape[-2:] == (n_stimuli, n_stimuli):
        square = array.reshape(-1, n_stimuli, n_stimuli)
        pairs = _pairs_of(square[:, rows, columns], square[:, columns, rows])
        diagonal = np.diagonal(square, axis1=1, axis2=2)
        if np.isfinite(diagonal).any() and np.nanmean(diagonal) > max(np.nanmean(pairs), 1e-6):
            raise DataError("The RDMs are largest on the diagonal, so they hold similarities. Give 1 - r.")
    elif array.ndim in (1, 2) and array.shape[-1] == len(rows):
        pairs = array.reshape(-1, len(rows))
    else:
        raise DataError(
            f"For {n_stimuli} stimuli, RDMs are ([subject,] {n_stimuli}, {n_stimuli}) or condensed to "
            f"([subject,] {len(rows)}), but these are {array.shape}."
        )
    full = np.zeros((len(pairs), n_stimuli, n_stimuli))
    full[:, rows, columns] = full[:, columns, rows] = pairs
    return full


def _pairs_of(upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """Each pair's value, from a symmetric matrix or one with a single triangle filled."""
    for filled, other in ((upper, lower), (lower, upper)):
        if not np.nan_to_num(other).any():
            return filled
    if not np.allclose(upper, lower, rtol=1e-4, atol=1e-6 * np.nanmax(np.abs(upper)), equal_nan=True):
        raise DataError("The RDMs are not symmetric. Subjects go on the first axis.")
    return upper


def as_labels(values: Any, length: int, what: str) -> np.ndarray | None:
    """One text label per item. A single string labels them all."""
    if values is None:
        return None
    items = [values] * length if isinstance(values, str) else list(np.asarray(values, dtype=object))
    if len(items) != length:
        raise DataError(f"{what} has {len(items)} values, where {length} are needed.")
    for index, item in enumerate(items):
        if item is None or str(item) in ("", "nan", "<NA>"):
            raise DataError(f"{what} has no value at position {index}.")
    return np.array([str(item) for item in items])
