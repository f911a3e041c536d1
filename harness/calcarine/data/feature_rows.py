"""Put labelled rows of features in the order of a recording's images."""

from typing import Any

import numpy as np

from calcarine.data.axes import as_texts
from calcarine.data.frames import labelled_rows
from calcarine.data.matching import FileIndex, first_repeated
from calcarine.data.recording import Recording
from calcarine.data.roles import listed
from calcarine.errors import DataError


def in_image_order(features: Any, recording: Recording) -> Any:
    """A DataFrame or DataArray that has ids for its first axis is matched by them."""
    values, ids = labelled_rows(features, "features")
    return values if ids is None else values[rows_by_id(np.asarray(ids), recording)]


def rows_by_id(labels: np.ndarray, recording: Recording) -> np.ndarray:
    """Each image's row, by its stimulus id or else by its file. Rows for other images are passed over."""
    ids = as_texts(labels)
    if twice := first_repeated(ids):
        raise DataError(f"The id {twice!r} has more than one row.")
    row_of = {name: row for row, name in enumerate(ids)}
    shown = recording.stimulus_ids[recording.picture_stimulus].tolist()
    if all(name in row_of for name in shown) and not first_repeated(recording.stimulus_ids):
        return np.array([row_of[name] for name in shown])
    files = FileIndex(recording.pictures)
    known = [name for name in ids if files.candidates(name)]
    by_file = {at.name: row_of[name] for name, at in zip(known, files.find_all(known, "The ids"), strict=True)}
    for name, picture in zip(shown, recording.pictures, strict=True):
        if name not in row_of and picture.name not in by_file:
            raise DataError(f"There is no row for the stimulus {name!r} ({picture.name}). The ids are {listed(ids)}.")
    rows = [by_file.get(picture.name, -1) for picture in recording.pictures]
    if any(row < 0 or row_of.get(name, row) != row for name, row in zip(shown, rows, strict=True)):
        raise DataError(f"Some of the ids name stimuli, and some name files: {listed(ids)}. Use one kind.")
    return np.array(rows)
