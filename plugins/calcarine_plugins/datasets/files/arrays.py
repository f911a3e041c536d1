"""Pick the array and its labels from the variables of a file."""

from collections.abc import Mapping

from calcarine import DataError
from calcarine.data.labelled import LABEL_AXES, Annotated, Vector, last_name
from calcarine.data.roles import has_role, listed
from calcarine.errors import suggest
from calcarine_plugins.datasets.files.variable import Variable

Labels = Mapping[str, str | None]


def is_label(variable: Variable, labels: Labels) -> bool:
    is_named = any(has_role(last_name(variable.name), role) for role in (*LABEL_AXES, "id", "file"))
    is_coordinate = variable.axis_names == (variable.name,)
    return variable.name in labels.values() or is_coordinate or (is_named and variable.is_vector)


def data_variables(variables: Mapping[str, Variable], labels: Labels) -> list[Variable]:
    numbers = [at for at in variables.values() if at.kind == "numbers" and at.size > 1]
    return [at for at in numbers if not is_label(at, labels)]


def pick_array(variables: Mapping[str, Variable], name: str | None, labels: Labels) -> Variable:
    if name is not None:
        if name not in variables:
            raise DataError(f"There is no variable {name!r}. {suggest(name, variables)}")
        if variables[name].kind != "numbers":
            variables[name].read()  # an opaque variable says why it cannot be read
            raise DataError(f"The variable {name!r} holds text, not numbers.")
        return variables[name]
    arrays = data_variables(variables, labels)
    if len(arrays) > 1:
        shapes = listed(f"{at.name} {at.shape}" for at in arrays)
        raise DataError(f"There are several arrays: {shapes}. Choose one with the key `variable`.")
    if not arrays:
        _refuse_opaque(variables)
        raise DataError(f"There is no array of numbers among the variables ({listed(variables)}).")
    return arrays[0]


def annotate(array: Variable, variables: Mapping[str, Variable], labels: Labels) -> Annotated:
    """The array, with the variables that could label its axes."""
    vectors = {}
    for name, variable in variables.items():
        if variable.kind == "opaque" and name in labels.values():
            variable.read()
        if variable is array or not variable.is_vector:
            continue
        if array.axis_names is None:
            is_note = variable.size == 1 and 1 not in array.shape and name not in labels.values()
            if not is_note and (variable.size in array.shape or variable.kind == "text" or is_label(variable, labels)):
                vectors[name] = Vector(variable.read().ravel())
        elif variable.axis_names and len(variable.shape) == 1 and variable.axis_names[0] in array.axis_names:
            vectors[name] = Vector(variable.read(), array.axis_names.index(variable.axis_names[0]))
    has_ids = any(has_role(last_name(name), role) for name in vectors for role in ("stimulus", "id", "file"))
    if not has_ids and "stimulus" not in labels:
        _refuse_opaque(variables, " If the file holds no stimulus ids, set `labels: {stimulus: null}`.")
    _refuse_opaque({name: at for name, at in variables.items() if _is_unread_label(name, labels)})
    return Annotated(array, array.axis_names, vectors, labels)


def _is_unread_label(name: str, labels: Labels) -> bool:
    return any(has_role(last_name(name), role) for role in LABEL_AXES if role not in labels)


def _refuse_opaque(variables: Mapping[str, Variable], advice: str = "") -> None:
    try:
        for variable in variables.values():
            if variable.kind == "opaque":
                variable.read()
    except DataError as error:
        raise DataError(f"{error}{advice}") from error
