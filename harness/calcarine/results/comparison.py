"""Paired differences between two models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from calcarine.errors import UsageError, join_names, suggest
from calcarine.io import natural_key
from calcarine.results.overall import ColumnFacts, Headline, OverallTests, Records, by_region, in_overall
from calcarine.results.ranks import PairedTests, holm
from calcarine.results.score_sets import ScoreSet, Source, is_result, of_results, open_scores
from calcarine.results.store import Record
from calcarine.results.tables import not_compared
from calcarine.results.views import OUTDATED, WITH_VALUE, counted, model_label
from calcarine.scoring.intervals import LEVEL

# The last axis of an array of tests holds these, and then the lead of the first model, positive if it is better.
_NUMBERS = ("first", "second", "difference", "ci_low", "ci_high", "p_value")
_NO_TEST = [np.nan] * (len(_NUMBERS) + 1)
CURVE_VARIABLES = ("difference_by_time", "band_low", "band_high")


@dataclass(frozen=True)
class Differences:
    """The paired differences among some models on one score. Arrays follow `models`.

    Attributes:
        margin: By (model, other model), half the width of the 95% interval of the difference in `score`.
    """

    models: list[str]
    score: np.ndarray
    margin: np.ndarray
    tests: PairedTests

    @classmethod
    def in_column(cls, records: Sequence[Record]) -> Self:
        """Among the records of one dataset and metric."""
        tests = PairedTests.among(records)
        score, raw = (np.array([record.summary[key] for record in records], float)[:, None] for key in ("score", "raw"))
        # The test is on raw, which the shared ceiling turns into score. This is the slope between the two.
        slope = np.tile(2 * score / np.where(raw == 0, 1, raw), len(records))
        np.divide(score - score.T, tests.lead, out=slope, where=tests.lead != 0)
        return cls([record.names[0] for record in records], score[:, 0], tests.margin * np.abs(slope), tests)

    @classmethod
    def on_headlines(cls, headlines: Sequence[Headline], records: Records, models: Sequence[str]) -> Self:
        """On a region's or an overall score, among those of the `models` that have it."""
        tests = OverallTests.on(headlines, records, models)
        return cls(tests.models, tests.score, tests.margin, tests)


def compare_scores(first: Any, second: Any, source: Source | None = None) -> xr.Dataset:
    """`calcarine.compare`, for two models that have scores. Each is a result, or a name in the `source`."""
    names = [model for model in (first, second) if isinstance(model, str)]
    if unscored := [model for model in (first, second) if not (isinstance(model, str) or is_result(model))]:
        raise UsageError(
            f"A {type(unscored[0]).__name__} has no score to compare. Give a result of calcarine.score or a model's "
            "name in a results folder, or pass data= to score it."
        )
    if not names and source is not None:
        raise UsageError("Two results are compared with each other alone, so leave out the folder.")
    stored = scores = open_scores("results" if source is None else source) if names else None
    for name in names:
        if stored and name not in stored.labels("model"):
            raise UsageError(f"{stored.name} has no model {name!r}. {suggest(name, stored.labels('model'))}")
    if stored and len(names) == 2:
        return _compared(first, second, stored)

    sides = []
    for model in (first, second):
        if stored and isinstance(model, str):
            sides.append([cell for cell in stored.records if cell[0] == model])
        else:
            scores = of_results([(None, model)], among=scores)
            sides.append(list(scores.records))
    assert scores
    one, other = ([scores.all_records[cell] for cell in side] for side in sides)
    _require_common_column(one, other)
    both = replace(scores, records={record.names: record for record in (*one, *other)})
    comparison = _compared(one[0].names[0], other[0].names[0], both)
    return comparison.squeeze([dim for dim in ("dataset", "metric") if comparison.sizes[dim] == 1])


def _require_common_column(one: list[Record], other: list[Record]) -> None:
    """Refuse scores of different data or metrics, which no test can pair."""
    for place, axis, fault in ((1, "dataset", "on different data"), (2, "metric", "under different metrics")):
        if not {record.names[place] for record in one} & {record.names[place] for record in other}:
            first, second = (
                f"{side[0].names[0]!r} has {join_names([*dict.fromkeys(_described(axis, record) for record in side)])}"
                for side in (one, other)
            )
            raise UsageError(f"The scores are {fault}, and cannot be compared: {first}, but {second}.")


def _described(axis: str, record: Record) -> str:
    facts = record.descriptions[axis]
    if axis == "metric":
        return f"{record.names[2]!r} {facts['definition']}"
    sizes = [f"{facts['stimuli']:,} stimuli"] if "stimuli" in facts else []
    sizes += [counted(facts["units"], "unit")] if "units" in facts else []
    return f"{record.names[1]!r} ({', '.join(sizes)})" if sizes else repr(record.names[1])


def _compared(first: str, second: str, scores: ScoreSet) -> xr.Dataset:
    records = scores.records
    _, datasets, metrics = (sorted(set(names)) for names in zip(*records, strict=True))
    reasons = np.full((len(datasets), len(metrics)), "", object)
    tests = np.tile(_NO_TEST, (*reasons.shape, 1))
    simulated, unranked = np.zeros(len(datasets), bool), set()
    for row, column in np.ndindex(reasons.shape):
        stored = [records.get((model, datasets[row], metrics[column])) for model in (first, second)]
        pair = [record for record in stored if record and record.status in WITH_VALUE]
        if len(pair) < 2:
            continue
        if not all(record.summary.get("estimate") for record in pair):
            unranked.add(metrics[column])
            continue
        simulated[row] = pair[0].descriptions["dataset"].get("simulated", False)
        if outdated := [record for record in pair if record.status == OUTDATED]:
            sentences = (f"The score of {record.names[0]} is outdated. {record.reason}".strip() for record in outdated)
            reasons[row, column] = " ".join(sentences)
        else:
            tests[row, column] = _numbers(Differences.in_column(pair))

    dims, tested = ("dataset", "metric"), np.isfinite(tests[..., -2])
    result = xr.Dataset(
        _variables("", dims, tests, [first, second], _adjusted(tests)) | {"reason": (dims, reasons)},
        {"dataset": datasets, "metric": metrics, "simulated": ("dataset", simulated)},
    )
    if not tested.any():
        score = "current score" if (reasons != "").any() else "score"
        fault = f"{first!r} and {second!r} have no {score} on the same dataset and metric in {scores.name}."
        if unranked:
            fault += f" Their values under {join_names(sorted(unranked))} rank no model, and have no paired test."
        raise UsageError(" ".join([fault, *not_compared(result)]))
    kept = tested | (reasons != "")
    result = result.isel(dataset=kept.any(1), metric=kept.any(0))
    result = result.merge(_on_suites([first, second], scores)).assign(_over_time([first, second], result, scores))
    labels = {record.names[0]: model_label(record) for record in records.values() if record.status == "ok"}
    return result.assign_attrs(analysis="comparison", first_model=labels[first], second_model=labels[second])


def _over_time(pair: list[str], comparison: xr.Dataset, scores: ScoreSet) -> dict[str, xr.DataArray]:
    """The `CURVE_VARIABLES` by (dataset, metric, time), if both models have curves in some column that was tested."""
    differences = {}
    for dataset, metric in comparison["p_value"].to_series().dropna().index:
        one, other = (scores.curves(scores.records[model, dataset, metric]) for model in pair)
        if one is not None and other is not None:
            from calcarine.scoring.time import compare_curves  # which imports torch

            differences[dataset, metric] = compare_curves(one, other)
    if not differences:
        return {}
    times = np.unique(np.concatenate([curves["time"].values for curves in differences.values()]))
    blank = xr.full_like(comparison["p_value"], np.nan).expand_dims(time=times, axis=-1)
    arrays = {name: blank.copy() for name in CURVE_VARIABLES}
    for (dataset, metric), curves in differences.items():
        for name, array in arrays.items():
            array.loc[dataset, metric, curves["time"].values] = curves[name].values
    return arrays


def _numbers(pair: Differences) -> list[float]:
    if len(pair.models) < 2:
        return _NO_TEST
    difference, margin, tests = pair.score[0] - pair.score[1], pair.margin[0, 1], pair.tests
    return [*pair.score, difference, difference - margin, difference + margin, tests.p_values[0, 1], tests.lead[0, 1]]


def _on_suites(pair: list[str], scores: ScoreSet) -> xr.Dataset:
    """The `overall_` and `region_` variables, of the suites on which both models have a region's score."""

    def test(headlines: tuple[Headline, ...]) -> list[float]:
        return _numbers(Differences.on_headlines(headlines, scores.records, pair))

    facts = ColumnFacts(scores.all_records)
    overall, regional = {}, {}
    for name, suite in scores.suites.items():
        headlines = facts.headlines(suite)
        rows = {region: test(members) for region, members in by_region(headlines).items()}
        if rows := {region: numbers for region, numbers in rows.items() if np.isfinite(numbers[0])}:
            overall[name], regional[name] = test(in_overall(headlines)), rows
    if not overall:
        return xr.Dataset()
    regions = sorted({region for rows in regional.values() for region in rows}, key=natural_key)
    tests = np.array([[rows.get(region, _NO_TEST) for region in regions] for rows in regional.values()])
    variables = _variables("overall_", ("suite",), np.array(list(overall.values())), pair)
    variables |= _variables("region_", ("suite", "region"), tests, pair, np.array([*map(_adjusted, tests)]))
    return xr.Dataset(variables, {"suite": list(overall), "region": regions})


def _adjusted(tests: np.ndarray) -> np.ndarray:
    """The p-values, with Holm's correction over all the tests that were made."""
    p_values = tests[..., -2].copy()
    p_values[np.isfinite(p_values)] = holm(p_values[np.isfinite(p_values)])
    return p_values


def _variables(
    prefix: str, dims: tuple[str, ...], tests: np.ndarray, pair: list[str], adjusted: np.ndarray | None = None
) -> dict[str, tuple]:
    """An array of tests as variables. `better` goes by the adjusted p-values if there are any."""
    arrays = {name: tests[..., place] for place, name in enumerate(_NUMBERS)}
    if adjusted is not None:
        arrays["p_adjusted"] = adjusted
    differs = arrays.get("p_adjusted", arrays["p_value"]) < 1 - LEVEL
    arrays["better"] = np.where(differs, np.where(tests[..., -1] > 0, *pair), "").astype(object)
    return {prefix + name: (dims, array) for name, array in arrays.items()}
