"""Put each row of responses or RDMs at the stimulus that it belongs to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from calcarine.data.axes import arrange_rdms, arrange_responses, as_texts, check_size
from calcarine.data.labelled import Labelled
from calcarine.data.matching import Roster, first_repeated
from calcarine.data.roles import STIMULUS_LABELS
from calcarine.data.window import window_mean
from calcarine.errors import DataError


def stimulus_rows(given: Labelled, stimuli: Roster, what: str) -> np.ndarray | None:
    """The stimulus of each row, or None where the rows have no ids."""
    ids = given.labels.get("stimulus")
    if ids is None:
        return None
    ids = as_texts(ids)
    if given.has_presentations:
        distinct, inverse = np.unique(ids, return_inverse=True)
        return stimuli.rows(distinct.tolist(), what)[inverse]
    if ids != stimuli.ids and (twice := first_repeated(ids)):
        raise DataError(
            f"{what} have several rows for the stimulus {twice!r}. "
            "If an array has a row per trial, call that axis 'presentation' in dims."
        )
    return stimuli.rows(ids, what)


def placed_responses(
    given: Labelled, rows: np.ndarray | None, n_stimuli: int, times: Any, window: Sequence[float] | None
) -> np.ndarray:
    """(stimulus, repeat, unit). A stimulus that no row names has NaN, and is counted as left out of a score."""
    if "time" in given.dims:
        if times is not None and "time" in given.labels:
            raise DataError("The responses carry their own times, so leave out times.")
        values = window_mean(given.values, given.dims.index("time"), given.labels.get("time", times), window)
    elif window is not None or times is not None:
        raise DataError(f"window and times need a time axis, but the responses have the axes {list(given.dims)}.")
    else:
        values = given.read()
    dims = [dim for dim in given.dims if dim != "time"]
    if rows is None:
        return arrange_responses(values, dims, n_stimuli)
    values = arrange_responses(values, dims, len(rows))
    earlier = pd.Series(rows).groupby(rows).cumcount().to_numpy()  # presentations of the same stimulus
    shape = (n_stimuli, int(earlier.max()) + values.shape[1], values.shape[2])
    placed = _all_missing(shape, "The responses to all the images")
    placed[rows[:, None], earlier[:, None] + np.arange(values.shape[1])] = values
    return placed


def placed_rdms(given: Labelled, rows: np.ndarray | None, n_stimuli: int) -> np.ndarray:
    """(subject, stimulus, stimulus)."""
    values = given.read()
    if rows is None:
        return arrange_rdms(values, n_stimuli)
    if "other" in given.labels:
        across = Roster("row", as_texts(given.labels["stimulus"]))
        order = np.argsort(across.rows(as_texts(given.labels["other"]), "The columns of the RDMs"))
        values = np.take(np.asanyarray(values), order, axis=given.dims.index("other"))
    values = arrange_rdms(values, len(rows))
    placed = _all_missing((len(values), n_stimuli, n_stimuli), "The RDMs of all the images")
    placed[:, rows[:, None], rows] = values
    placed[:, np.arange(n_stimuli), np.arange(n_stimuli)] = 0
    return placed


def carried_labels(given: Labelled, rows: np.ndarray | None, stimuli: Roster) -> dict[str, np.ndarray]:
    """The categories, groups and split that came with the rows, in the order of the stimuli."""
    carried = {role: np.asarray(given.labels[role]) for role in STIMULUS_LABELS if role in given.labels}
    if rows is None or not carried:
        return carried
    if len(absent := np.setdiff1d(np.arange(len(stimuli.ids)), rows)):
        raise DataError(
            f"The stimulus {stimuli.ids[absent[0]]!r} has no responses, and so no {next(iter(carried))}. "
            "Give only the images that were shown."
        )
    first = np.unique(rows, return_index=True)[1]
    for role, values in carried.items():
        texts = np.array(as_texts(values))
        if (differs := texts != texts[first][rows]).any():
            raise DataError(f"The rows of the stimulus {stimuli.ids[rows[differs.argmax()]]!r} differ in their {role}.")
    return {role: values[first] for role, values in carried.items()}


def _all_missing(shape: tuple[int, ...], what: str) -> np.ndarray:
    check_size(shape, what)
    return np.full(shape, np.nan)
