"""Bring users' arrays to the axes and types that a recording holds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calcarine.errors import DataError, suggest

RESPONSE_DIMS = ("stimulus", "repeat", "unit")
MAX_VALUES = 2**30


def check_size(shape: Sequence[int], what: str) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise DataError(f"{what} would be an array of {tuple(shape)}, more than the limit of {MAX_VALUES:,} values.")


def as_numbers(values: Any, what: str) -> np.ndarray:
    """A float64 copy, with masked entries as NaN."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        array = np.ma.filled(np.ma.array(values, dtype=np.float64, copy=True), np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"The {what} are not an array of real numbers: {error}") from error
    if np.isinf(array).any():
        raise DataError(f"The {what} hold infinite values. Mark missing ones with NaN.")
    return np.asarray(array)


def check_dims(dims: Sequence[str], shape: tuple[int, ...]) -> tuple[str, ...]:
    dims, known = list(dims), (*RESPONSE_DIMS, "time")
    for dim in dims:
        if dim not in known:
            raise DataError(f"The responses have the unknown axis {dim!r} in dims {dims}. {suggest(str(dim), known)}")
    if len(dims) != len(shape) or len(set(dims)) != len(dims) or "stimulus" not in dims:
        raise DataError(f"dims {dims} must name each axis of the responses {shape} once, one of them 'stimulus'.")
    if 0 in shape:
        raise DataError(f"The responses {shape} are empty.")
    return tuple(dims)


def arrange_responses(responses: Any, dims: Sequence[str], n_stimuli: int) -> np.ndarray:
    """Responses as (stimulus, repeat, unit)."""
    array, dims = as_numbers(responses, "responses"), list(dims)
    for dim in RESPONSE_DIMS:
        if dim not in dims:
            array, dims = array[..., None], [*dims, dim]
    array = np.ascontiguousarray(array.transpose([dims.index(dim) for dim in RESPONSE_DIMS]))
    if len(array) != n_stimuli:
        raise DataError(f"There are {n_stimuli} stimuli, but the responses' stimulus axis has {len(array)}.")
    return array


def evident_dims(shape: tuple[int, ...], n_stimuli: int) -> list[str]:
    """Axes are never guessed: at most two, of which just one can be the stimuli."""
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


def as_texts(values: Any) -> list[str]:
    """Labels as text. MATLAB holds the id 7 as 7.0, and HDF5 holds text as bytes."""

    def text(item: Any) -> str:
        if isinstance(item, bytes):
            return item.decode(errors="replace")
        return str(int(item) if isinstance(item, float | np.floating) and item.is_integer() else item)

    return [text(item) for item in np.asarray(values, dtype=object).ravel()]


def as_labels(values: Any, length: int, what: str) -> np.ndarray | None:
    """One text label per item. A single string labels them all."""
    if values is None:
        return None
    items = np.asarray([values] * length if isinstance(values, str) else values, dtype=object).ravel()
    if len(items) != length:
        raise DataError(f"{what} has {len(items)} values, where {length} are needed.")
    texts = as_texts(items)
    for index, (item, text) in enumerate(zip(items, texts, strict=True)):
        if not text or (text in ("None", "nan", "<NA>") and not isinstance(item, str | bytes)):
            raise DataError(f"{what} has no value at position {index}.")
    return np.array(texts)
