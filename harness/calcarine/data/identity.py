"""Give the stimuli their ids, and each image its stimulus."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calcarine.data.axes import as_labels, as_texts
from calcarine.data.images import Picture, default_ids, natural_key, read_images
from calcarine.data.matching import FileIndex, Roster
from calcarine.errors import DataError


@dataclass(frozen=True)
class Shown:
    pictures: tuple[Picture, ...]
    picture_stimulus: np.ndarray
    stimuli: Roster
    is_named: bool  # images in memory have only their positions for ids

    @classmethod
    def of(cls, images: Any, ids: Any, conditions: Any) -> "Shown":
        pictures = read_images(images)
        if (shown := as_labels(conditions, len(pictures), "conditions")) is not None:
            return cls._of_conditions(pictures, shown.tolist(), ids)
        if ids is not None and isinstance(images, str | os.PathLike):
            # A folder has no order of its own, so ids that name its files set the order.
            files, labels = FileIndex(pictures), as_texts(ids)
            if any(map(files.candidates, labels)):
                pictures = tuple(files.find_all(labels, "stimulus_ids"))
        named = np.asarray(as_labels(default_ids(pictures) if ids is None else ids, len(pictures), "stimulus_ids"))
        has_files = any(picture.name != str(index) for index, picture in enumerate(pictures))
        stimuli = Roster("stimulus", named.tolist(), pictures if has_files else ())
        return cls(pictures, np.arange(len(pictures)), stimuli, has_files or ids is not None)

    @classmethod
    def _of_conditions(cls, pictures: tuple[Picture, ...], shown: list[str], ids: Any) -> "Shown":
        order = list(dict.fromkeys(shown)) if ids is None else as_texts(ids)
        row_of = {name: row for row, name in enumerate(order)}
        if len(row_of) != len(order):
            raise DataError("stimulus_ids must name each condition once.")
        if unmatched := sorted(set(row_of) ^ set(shown)):
            raise DataError(f"stimulus_ids and conditions differ: only one of them has {unmatched[0]!r}.")
        return cls(pictures, np.array([row_of[name] for name in shown]), Roster("stimulus", order), True)

    def named_after(self, labels: Any) -> "Shown":
        """Images without names take the ids of the rows, provided that those suggest no other order."""
        if self.is_named or labels is None:
            return self
        ids = as_texts(labels)
        if len(ids) != len(self.pictures) or ids != sorted(ids, key=natural_key):
            raise DataError(
                f"The {len(ids)} rows have ids ({', '.join(ids[:3])}, ...), but the {len(self.pictures)} images have "
                "no names to match them to. Give each image's id with stimulus_ids."
            )
        return replace(self, stimuli=Roster("stimulus", ids), is_named=True)
