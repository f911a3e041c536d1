"""A brain recording: images, and responses or RDMs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from calcarine.data.axes import arrange_rdms, arrange_responses, as_labels
from calcarine.data.images import Picture, default_ids, read_images
from calcarine.errors import DataError
from calcarine.hashing import digest


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """Build one with `from_arrays`. A stimulus is one row of responses; it may be shown by several images."""

    pictures: tuple[Picture, ...]
    picture_stimulus: np.ndarray  # the row that each picture belongs to
    stimulus_ids: np.ndarray
    responses: np.ndarray | None = None  # (stimulus, repeat, unit), NaN where missing
    rdms: np.ndarray | None = None  # (subject, stimulus, stimulus)
    unit_ids: np.ndarray | None = None
    regions: np.ndarray | None = None  # of each unit or RDM
    subjects: np.ndarray | None = None  # of each unit or RDM
    categories: np.ndarray | None = None
    groups: np.ndarray | None = None
    split: np.ndarray | None = None
    degrees: float | None = None

    @classmethod
    def from_arrays(
        cls,
        images: Any,
        responses: Any = None,
        dims: Sequence[str] | None = None,
        *,
        rdms: Any = None,
        stimulus_ids: Any = None,
        conditions: Any = None,
        categories: Any = None,
        groups: Any = None,
        split: Any = None,
        unit_ids: Any = None,
        regions: Any = None,
        subjects: Any = None,
        degrees: float | None = None,
    ) -> "Recording":
        """Check and copy a recording.

        images: a folder, a zip, or a sequence of paths, PIL images or arrays, in the order of the responses.
        responses, dims: an array whose axes `dims` names from "stimulus", "repeat" and "unit".
        rdms: dissimilarities in place of responses, square or condensed, one per subject.
        conditions: each image's stimulus id, where several images share a row. Their features are averaged.
        categories, groups, split: one per stimulus. A group stays within one fold. `split` holds "train"
            and "test", or the names of the dataset's own folds.
        regions, subjects: one per unit, or per RDM.
        degrees: the images' width in degrees of visual angle.
        """
        if responses is not None and rdms is not None:
            raise DataError("Give responses or RDMs, not both.")
        if degrees is not None and not 0 < degrees <= 360:
            raise DataError(f"degrees is {degrees}, but must be above 0 and at most 360.")
        pictures = read_images(images)
        ids, picture_stimulus = _stimuli_of(pictures, stimulus_ids, conditions)
        n_stimuli, n_sources = len(ids), 0
        if responses is not None:
            responses = arrange_responses(responses, dims, n_stimuli)
            n_sources = responses.shape[2]
            unit_ids = as_labels(range(n_sources) if unit_ids is None else unit_ids, n_sources, "unit_ids")
        if rdms is not None:
            rdms = arrange_rdms(rdms, n_stimuli)
            n_sources = len(rdms)
            subjects = range(1, n_sources + 1) if subjects is None else subjects
        return cls(
            pictures,
            picture_stimulus,
            ids,
            responses,
            rdms,
            unit_ids if responses is not None else None,
            as_labels(regions, n_sources, "regions"),
            as_labels(subjects, n_sources, "subjects"),
            as_labels(categories, n_stimuli, "categories"),
            as_labels(groups, n_stimuli, "groups"),
            _checked_split(as_labels(split, n_stimuli, "split")),
            degrees,
        )

    @property
    def n_stimuli(self) -> int:
        return len(self.stimulus_ids)

    def by_region(self) -> dict[str, "Recording"]:
        """One recording for each region, in the order of first appearance."""
        if self.regions is None:
            return {"": self}
        return {str(name): self._only(self.regions == name) for name in dict.fromkeys(self.regions)}

    def _only(self, kept: np.ndarray) -> "Recording":
        if kept.all():
            return self
        names = ("rdms", "unit_ids", "regions", "subjects")
        cut = {name: value[kept] for name in names if (value := getattr(self, name)) is not None}
        return replace(self, responses=None if self.responses is None else self.responses[..., kept], **cut)

    def content_digest(self) -> str:
        """A digest of everything but the images' pixels."""
        return digest({at.name: getattr(self, at.name) for at in fields(self) if at.name != "pictures"})

    def __repr__(self) -> str:
        held = "" if self.rdms is None else f", {len(self.rdms)} RDMs"
        if self.responses is not None:
            held = f", {self.responses.shape[1]} repeats, {self.responses.shape[2]} units"
        return f"<Recording: {self.n_stimuli} stimuli{held}>"


def _stimuli_of(pictures: tuple[Picture, ...], ids: Any, conditions: Any) -> tuple[np.ndarray, np.ndarray]:
    """The stimulus ids, and each picture's row among them."""
    shown = as_labels(conditions, len(pictures), "conditions")
    if shown is None:
        named = as_labels(default_ids(pictures) if ids is None else ids, len(pictures), "stimulus_ids")
        return np.asarray(named), np.arange(len(pictures))
    order = list(dict.fromkeys(shown)) if ids is None else [str(name) for name in ids]
    row_of = {name: row for row, name in enumerate(order)}
    if len(row_of) != len(order):
        raise DataError("stimulus_ids must name each condition once.")
    if unmatched := sorted(set(row_of) ^ set(shown.tolist())):
        raise DataError(f"stimulus_ids and conditions differ: only one of them has {unmatched[0]!r}.")
    return np.array(order), np.array([row_of[name] for name in shown])


def _checked_split(split: np.ndarray | None) -> np.ndarray | None:
    if split is None:
        return None
    split = np.char.lower(np.char.strip(split))
    names = set(split.tolist())
    is_hold_out = any(name.startswith(("train", "test", "val")) for name in names) or len(names) < 3
    if is_hold_out and names != {"train", "test"}:
        raise DataError(
            f"split holds {sorted(names)}. It takes 'train' and 'test', or the names of three or more folds."
        )
    return split
