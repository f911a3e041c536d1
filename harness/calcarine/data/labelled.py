"""Arrays whose axes are named and whose rows may carry ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calcarine.data.axes import as_texts, check_dims, evident_dims
from calcarine.data.roles import STIMULUS_LABELS, UNIT_LABELS, has_role, listed
from calcarine.errors import DataError, suggest

PRESENTATION = "presentation"
# The axis that each kind of label runs along.
LABEL_AXES = {"stimulus": "stimulus", "unit": "unit", "time": "time"}
LABEL_AXES |= dict.fromkeys(STIMULUS_LABELS, "stimulus") | dict.fromkeys(UNIT_LABELS, "unit")


@dataclass(frozen=True)
class Labelled:
    """`values` needs only a shape and slicing, so it may stay on disk. `labels` has keys of `LABEL_AXES`."""

    values: Any
    dims: tuple[str, ...]
    labels: dict[str, Any] = field(default_factory=dict)
    has_presentations: bool = False  # the stimulus axis has a row per trial, so its ids recur

    def read(self) -> Any:
        return self.values[(slice(None),) * len(self.dims)]


@dataclass(frozen=True)
class Vector:
    """A coordinate or variable beside an array. Files without named axes do not say which it runs along."""

    values: np.ndarray
    axis: int | None = None


@dataclass(frozen=True)
class Annotated:
    """An array as it was given. `chosen` names the vector for a kind of label, or None to go without."""

    values: Any
    axis_names: Sequence[str] | None = None
    vectors: Mapping[str, Vector] = field(default_factory=dict)
    chosen: Mapping[str, str | None] = field(default_factory=dict)

    def as_responses(self, dims: Sequence[str] | None, n_stimuli: int) -> Labelled:
        shape, own = tuple(self.values.shape), [_axis_role(name) for name in self.axis_names or ()]
        if dims is None and not own:
            name = self._name_of("stimulus", None)
            dims = evident_dims(shape, n_stimuli if name is None else len(self.vectors[name].values))
        dims = list(own if dims is None else dims)
        has_presentations = PRESENTATION in dims
        own, dims = ([("stimulus" if dim == PRESENTATION else dim) for dim in names] for names in (own, dims))
        checked = check_dims(dims, shape)
        if any(given != named and named in dims for given, named in zip(dims, own, strict=False)):
            raise DataError(f"dims {dims} contradicts the responses' own axes, {list(self.axis_names or ())}.")
        labels = self.labels(checked)
        if has_presentations and ("repeat" in dims or "stimulus" not in labels):
            raise DataError("A presentation axis needs the stimulus id of each row, and takes the place of repeat.")
        return Labelled(self.values, checked, labels, has_presentations)

    def as_rdms(self) -> Labelled:
        """The axis of subjects is called "unit", and that of an RDM's columns "other"."""
        shape = tuple(self.values.shape)
        dims: tuple[str, ...] = ("unit", "pair")[-len(shape) :]
        if len(shape) in (2, 3) and shape[-1] == shape[-2]:
            dims = ("unit", "stimulus", "other")[-len(shape) :]
        elif len(shape) == 3 and shape[0] == shape[1]:
            dims = ("stimulus", "other", "unit")
        if len(dims) != len(shape):
            raise DataError(f"RDMs are ([subject,] n, n) or condensed to ([subject,] pairs), but these are {shape}.")
        labels = self.labels(dims)
        if "other" in dims and self.axis_names:
            column = self.vectors.get(self.axis_names[dims.index("other")])
            if column is not None and "stimulus" in labels:
                labels["other"] = column.values
        return Labelled(self.values, dims, labels)

    def labels(self, dims: Sequence[str]) -> dict[str, Any]:
        names = {}
        for role, along in LABEL_AXES.items():
            axis = dims.index(along) if along in dims else None
            if axis is None and not (along == "stimulus" or self.chosen.get(role)):
                continue
            if (name := self._name_of(role, axis)) is None:
                continue
            vector = self.vectors[name]
            if axis is not None and (vector.axis not in (None, axis) or len(vector.values) != self.values.shape[axis]):
                raise DataError(
                    f"{name!r} has {len(vector.values)} {role} labels, which do not run along the {along} axis of "
                    f"the array {tuple(self.values.shape)} with the axes {list(dims)}."
                )
            names[role] = name
        if "stimulus" not in names and "stimulus" not in self.chosen and "stimulus" in dims:
            self._refuse_unclaimed_ids(dims.index("stimulus"), set(names.values()))
        return {role: self.vectors[name].values for role, name in names.items()}

    def _name_of(self, role: str, axis: int | None) -> str | None:
        if role in self.chosen:
            name = self.chosen[role]
            if name is not None and name not in self.vectors:
                raise DataError(f"There is no list of {role} labels named {name!r}. {suggest(name, self.vectors)}")
            return name
        free = [name for name, at in self.vectors.items() if name not in self.chosen.values() and _along(at, axis)]
        own = self.axis_names[axis] if self.axis_names and axis is not None and LABEL_AXES[role] == role else None

        def named(kind: str) -> list[str]:
            return [name for name in free if name != own and has_role(last_name(name), kind)]

        tiers = [named(role), [name for name in free if name == own]]
        if role == "stimulus":
            tiers += [named("id"), named("file")]
        found: list[str] = next(filter(None, tiers), [])
        if len(found) > 1:
            raise DataError(f"Any of {listed(found)} could label each {role}. Keep one, or choose with `labels`.")
        return found[0] if found else None

    def _refuse_unclaimed_ids(self, axis: int, claimed: set[str]) -> None:
        """Rows go by position only where nothing suggests that they have an order of their own."""
        for name, vector in self.vectors.items():
            fits = name not in claimed and _along(vector, axis) and len(vector.values) == self.values.shape[axis]
            if fits and _could_be_ids(vector.values):
                raise DataError(
                    f"{name!r} may name the stimuli. If it does, call it stimulus_id or set `labels: {{stimulus: "
                    f"{name}}}`. If not, leave it out or set `labels: {{stimulus: null}}`."
                )


def last_name(name: str) -> str:
    """The name of a variable without the structs or groups that hold it."""
    return name.replace("/", ".").rpartition(".")[2]


def _could_be_ids(values: np.ndarray) -> bool:
    """Distinct text, or distinct whole numbers that are out of order."""
    if values.dtype.kind in "iuf":
        return bool((values == values.round()).all() and (values[1:] < values[:-1]).any()) and _are_distinct(values)
    return values.dtype.kind in "OSU" and _are_distinct(values)


def _are_distinct(values: np.ndarray) -> bool:
    return len(set(as_texts(values))) == len(values)


def _along(vector: Vector, axis: int | None) -> bool:
    return axis is None or vector.axis in (None, axis)


def _axis_role(name: str) -> str:
    return next((role for role in ("stimulus", "repeat", "unit", "time") if has_role(name, role)), name)
