"""A recording from a BrainIO assembly and stimulus set, with its rows in Brain-Score's order."""

from pathlib import Path

import numpy as np
import pandas as pd

from calcarine import DataError, Recording
from calcarine.errors import suggest
from calcarine_plugins.brainscore.assembly import open_assembly
from calcarine_plugins.brainscore.stimulus_set import id_column, pictures_of, read_stimulus_set


def load(
    assembly: Path,
    stimuli: Path,
    images: Path | None = None,
    degrees: float | None = None,
    region: str | None = None,
    window: tuple[float, float] | None = None,
    categories: str | None = None,
    subjects: str | None = None,
    repeats: list[str] | str | None = None,
) -> Recording:
    """`categories`, `subjects` and `repeats` name columns: by default object_name, subject and repetition."""
    with open_assembly(assembly) as file:
        trials, units = file.labels("presentation"), file.labels("neuroid")
        key = id_column(trials, assembly)
        described = _in_brainscore_order(trials, key, assembly)
        rows = pd.Index(described[key]).get_indexer(trials[key])
        slots = _repeat_slots(trials, key, repeats, list(trials.columns.difference(described.columns)), assembly)

        table = read_stimulus_set(stimuli, described[key])
        pictures = pictures_of(table, stimuli, images)
        described = described.join(table[table.columns.difference(described.columns)])
        both = f"{assembly} or {stimuli}"
        degrees = _degrees(described, degrees, both)
        labels = _column(described, categories, "object_name", both)
        kept = _in_region(units, region, assembly)

        responses = np.full((len(described), slots.max() + 1, kept.sum()), np.nan)
        responses[rows, slots] = file.responses(kept, file.bins_in(window))

    units = units[kept]
    people = _column(units, subjects, "subject", str(assembly))
    try:
        return Recording.from_arrays(
            pictures,
            responses,
            ("stimulus", "repeat", "unit"),
            stimulus_ids=described[key].tolist(),
            categories=labels,
            unit_ids=units.get("neuroid_id", units.index).tolist(),
            regions=_column(units, None, "region", str(assembly)) or region,
            subjects=people,
            degrees=degrees,
        )
    except DataError as error:
        raise DataError(f"In {both}: {error}") from error


def _in_brainscore_order(trials: pd.DataFrame, key: str, path: Path) -> pd.DataFrame:
    """A row for each stimulus, sorted by the coordinates that describe it, taken in the file's order."""
    if trials[key].isna().any():
        raise DataError(f"{path} has presentations with no {key}.")
    by_stimulus = trials.groupby(key)
    steady = [name for name in trials if name != "repetition" and by_stimulus[name].nunique(dropna=False).max() == 1]
    return trials.drop_duplicates(key)[steady].sort_values(steady[: steady.index(key) + 1], ignore_index=True)


def _repeat_slots(
    trials: pd.DataFrame, key: str, repeats: list[str] | str | None, varying: list[str], path: Path
) -> np.ndarray:
    """Each presentation's place on the repeat axis. Brain-Score's ceiling halves the sorted repetition labels."""
    names = [repeats] if isinstance(repeats, str) else repeats or [name for name in ["repetition"] if name in trials]
    for name in names:
        _column(trials, name, name, str(path))
    showings = trials.drop_duplicates([key, *varying])
    if (clash := showings.duplicated([key, *names])).any():
        raise DataError(
            f"{path} shows the stimulus {str(showings[key][clash].iloc[0])!r} under different values of "
            f"{', '.join(name for name in varying if name not in names)}, which may be conditions. "
            f"If those showings are repeats, set `repeats: [{', '.join(varying)}]`."
        )
    in_turn = trials.groupby(key).cumcount().to_numpy()
    if not names or len(showings) < len(trials):
        return in_turn
    labelled = trials.groupby(names, dropna=False).ngroup().to_numpy()
    # Labels that run on through a session would make an array of nearly nothing but gaps.
    return labelled if labelled.max() <= 4 * in_turn.max() else in_turn


def _column(table: pd.DataFrame, name: str | None, usual: str, where: str) -> list[object] | None:
    if name is not None and name not in table:
        raise DataError(f"There is no usable column {name!r} in {where}. {suggest(name, map(str, table))}")
    return table[name or usual].tolist() if (name or usual) in table else None


def _degrees(stimuli: pd.DataFrame, given: float | None, where: str) -> float:
    stated = [] if "degrees" not in stimuli else stimuli["degrees"].unique().tolist()
    if not stated and given is None:
        raise DataError(f"There is no column `degrees` in {where}. Set `degrees` to the images' width in degrees.")
    # No width reaches a thousand degrees, so a comma can only be a decimal mark.
    numerals = [str(width).replace(",", ".") for width in (*stated, given) if width is not None]
    widths = set(pd.to_numeric(numerals, errors="coerce").tolist())
    if len(widths) != 1 or np.isnan(min(widths)):
        setting = "" if given is None else f", and `degrees` is set to {given:g}"
        raise DataError(f"The column `degrees` in {where} holds {stated[:5]}{setting}. Give all images one width.")
    return float(widths.pop())


def _in_region(units: pd.DataFrame, region: str | None, path: Path) -> np.ndarray:
    if region is None or "region" not in units:
        return np.ones(len(units), bool)
    names = units["region"].astype(str)
    kept = (names.str.casefold() == region.casefold()).to_numpy(bool)
    if not kept.any():
        raise DataError(f"{path} has no region {region!r}. {suggest(region, names.unique())}")
    return kept
