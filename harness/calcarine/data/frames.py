"""Read the labels of xarray and pandas objects, so that their rows are never taken by position unawares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from calcarine.data.axes import as_labels, as_numbers, as_texts, check_dims, evident_dims
from calcarine.data.labelled import Annotated, Labelled, Vector
from calcarine.data.matching import Roster
from calcarine.data.roles import has_role, listed
from calcarine.errors import DataError

_ROW_NUMBERS = (
    "The index of the {} holds numbers that could be ids or old row numbers. "
    "Name the index to match by id, or pass .to_numpy() to go by position."
)


def labelled_responses(responses: Any, dims: Sequence[str] | None, stimuli: Roster) -> Labelled:
    if isinstance(responses, Labelled):
        return responses
    if not isinstance(responses, pd.DataFrame | pd.Series):
        return _annotated(responses, "responses").as_responses(dims, len(stimuli.ids))
    if isinstance(responses, pd.DataFrame):
        responses = _indexed_by_id(responses)
    ids = [_index_ids(index, "responses") for index in responses.axes]
    if dims is None:
        names_stimuli = [labels is not None and stimuli.knows(labels) for labels in ids]
        if names_stimuli == [False, True]:
            dims = ("unit", "stimulus")
        elif ids[0] is not None and names_stimuli != [True, True]:
            dims = ("stimulus", "unit")[: len(ids)]
        else:
            dims = evident_dims(responses.shape, len(stimuli.ids))
    dims = check_dims(dims, responses.shape)
    if _holds_row_numbers(responses.axes[dims.index("stimulus")]):
        raise DataError(_ROW_NUMBERS.format("responses"))
    labels = {dim: values for dim, values in zip(dims, ids, strict=True) if values is not None and dim != "repeat"}
    return Labelled(_frame_values(responses, "responses"), dims, labels)


def labelled_rdms(rdms: Any) -> Labelled:
    if isinstance(rdms, Labelled):
        return rdms
    if not isinstance(rdms, pd.DataFrame):
        return _annotated(rdms, "RDMs").as_rdms()
    values = _frame_values(rdms, "RDMs")
    rows, columns = (_index_ids(index, "RDMs") for index in rdms.axes)
    if values.shape[0] != values.shape[1] or not (rows or columns):
        return Annotated(values).as_rdms()
    return Labelled(values, ("stimulus", "other"), {"stimulus": rows or columns, "other": columns or rows})


def labelled_rows(array: Any, what: str) -> tuple[Any, Any]:
    """An array with a row per image, and the rows' ids if it has any."""
    if isinstance(array, xr.DataArray):
        if later := [dim for dim in array.dims[1:] if has_role(dim, "stimulus") or dim == "presentation"]:
            array = array.transpose(later[0], ...)
        return array.values, _annotated(array, what).labels(["stimulus", *["feature"] * (array.ndim - 1)]).get(
            "stimulus"
        )
    if isinstance(array, pd.DataFrame | pd.Series):
        frame = _indexed_by_id(array) if isinstance(array, pd.DataFrame) else array
        if _holds_row_numbers(frame.index):
            raise DataError(_ROW_NUMBERS.format(what))
        return _frame_values(frame, what), _index_ids(frame.index, what)
    return array, None


def aligned_labels(values: Any, length: int, roster: Roster | None, what: str) -> np.ndarray | None:
    """One label per stimulus or unit. A Series or DataArray with ids of its own is matched by them."""
    ids = None
    if isinstance(values, xr.DataArray) and values.ndim == 1 and roster is not None:
        ids = _annotated(values, what).labels([roster.noun]).get(roster.noun)
    elif isinstance(values, pd.Series) and roster is not None and values.index.nlevels == 1:
        ids = _index_ids(values.index, what)
        if ids is not None and _holds_row_numbers(values.index):
            if ids != roster.ids and roster.knows(ids):
                raise DataError(_ROW_NUMBERS.format(what))
            ids = None
    labels = as_labels(values, length, what)
    if ids is None or labels is None or roster is None:
        return labels
    return labels[np.argsort(roster.rows(as_texts(ids), f"The {what}"))]


def _annotated(array: Any, what: str) -> Annotated:
    if not isinstance(array, xr.DataArray):
        if isinstance(array, list | tuple) and any(isinstance(at, xr.DataArray | pd.DataFrame) for at in array):
            raise DataError(f"The {what} are a list of labelled arrays. Join them first, as xarray.concat does.")
        return Annotated(array if hasattr(array, "shape") else as_numbers(array, what))
    if stacked := [dim for dim, index in array.indexes.items() if index.nlevels > 1]:
        array = array.reset_index(stacked)
    vectors = {
        str(name): Vector(coordinate.values, array.dims.index(coordinate.dims[0]))
        for name, coordinate in array.coords.items()
        if coordinate.ndim == 1
    }
    return Annotated(array.variable, [str(dim) for dim in array.dims], vectors)


def _indexed_by_id(frame: pd.DataFrame) -> pd.DataFrame:
    """A column of numbered ids or repeats would otherwise pass for a unit."""
    if keys := [name for name in frame.columns if any(has_role(name, role) for role in ("repeat", "time", "unit"))]:
        raise DataError(f"The responses have the column {keys[0]!r}. Pivot them to one row per stimulus, or to xarray.")
    keys = [name for name in frame.columns if any(has_role(name, role) for role in ("stimulus", "id", "file"))]
    if len(keys) > 1:
        raise DataError(f"Any of the columns {listed(keys)} could name the stimuli. Keep one.")
    return frame.set_index(keys[0]) if keys else frame


def _index_ids(index: pd.Index, what: str) -> list[str] | None:
    if index.nlevels > 1:
        raise DataError(f"The {what} have an index of several levels. Turn them into a DataArray with .to_xarray().")
    return None if index.name is None and index.equals(pd.RangeIndex(len(index))) else as_texts(index)


def _holds_row_numbers(index: pd.Index) -> bool:
    return index.name is None and index.dtype.kind in "iu" and not index.equals(pd.RangeIndex(len(index)))


def _frame_values(frame: pd.DataFrame | pd.Series, what: str) -> np.ndarray:
    values = frame.to_numpy()
    return as_numbers(np.where(pd.isna(values), np.nan, values) if values.dtype == object else values, what)
