"""For which kinds of stimuli a score holds."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from calcarine.api.objects import OBJECT
from calcarine.api.score import AnyRegistry, regions_of
from calcarine.catalog.registry import Registry
from calcarine.contract.compute import Compute, full_precision
from calcarine.contract.metric import Metric, SimilarityMetric
from calcarine.contract.recording import Recording
from calcarine.data.labels import as_labels, as_texts, first_repeated
from calcarine.errors import DataError, NotApplicableError, UsageError
from calcarine.loading.datasets import dataset_identity
from calcarine.loading.metrics import LoadedMetric
from calcarine.results.score_sets import result_records
from calcarine.results.store import Record
from calcarine.results.views import marked_name
from calcarine.scoring.base import LoadedDataset
from calcarine.scoring.categories import MIN_STIMULI, category_scores


def by_category(
    result: xr.Dataset,
    data: Recording | str | None = None,
    categories: Any = None,
    *,
    metric: Metric | str | None = None,
    registry: AnyRegistry = None,
) -> xr.Dataset:
    """Score a result's held-out predictions within each category of stimuli. No model is run or fitted again.

    Args:
        result: What `score` or `load_cell` returned.
        data: The recording that it was scored on. A dataset with a name is found by that.
        categories: A label for each stimulus in the recording's order, or by stimulus id in a dictionary or a pandas
            Series. By default, the recording's own.
        metric: The result's metric, if that is one on pairs of stimuli and was given as an object.
        registry: As in `score`.

    Returns:
        By `category`: `score` with `ci_low` and `ci_high`, on the raw scale; the number of `stimuli`; and, for a
        regression on data with repeats, the `ceiling` on that same scale. A category that is too small has NaN.
        With several regions, there is a further dimension `region`.
    """
    parts = list(result_records(result))
    if "time" in result.dims:
        raise UsageError("Categories are scored at one time. Score the model again on a `window` of the recording.")
    if "predicted" not in result:
        raise UsageError(
            "This result holds no predictions. Only regressions and metrics on pairs store them. If it is of one, "
            "they were too large: score the model again with predictions=True, and one region at a time."
        )
    _, name, metric_name = parts[0][0].names
    if data is None and json.loads(parts[0][0].descriptions["dataset"]["definition"])["use"].startswith(OBJECT):
        raise UsageError("A result does not hold the responses. Give the recording that it was scored on, as data.")
    registry, compute = Registry.of(registry), Compute.choose("cpu")
    if data is None:
        data = name if len(parts) == 1 else parts[0][0].descriptions["dataset"]["entry"]
    datasets = regions_of(data, registry, compute)

    scores = []
    for record, part in parts:
        dataset = _scored_on(record, part, datasets)
        if "unit_region" in part.coords:
            part = part.isel(unit=(part["unit_region"] == record.descriptions["dataset"]["region"]).values)
        _require_matching(part, dataset.recording)
        on_pairs = _pair_metric(record, metric, registry) if "pair" in part["predicted"].dims else None
        with full_precision(dataset.device):
            scores.append(category_scores(part, dataset, _labels(categories, dataset.recording), on_pairs))
    regions = [record.descriptions["dataset"].get("region") for record, _ in parts]
    joined = scores[0] if len(scores) == 1 else xr.concat(scores, "region").assign_coords(region=regions)
    if joined["score"].isnull().all():
        raise NotApplicableError(
            f"No category is large enough. Each needs {MIN_STIMULI} tested stimuli and, under a regression, "
            "one more for each fold that it falls in. Join some categories."
        )
    return joined.assign_attrs(
        analysis="categories",
        of_model=marked_name(result.attrs["model"], parts[0][0].descriptions["model"]),
        dataset=data if isinstance(data, str) else name if len(parts) == 1 else "recording",
        metric=metric_name,
        simulated=int(parts[0][0].descriptions["dataset"].get("simulated", False)),
    )


def _scored_on(record: Record, result: xr.Dataset, datasets: list[LoadedDataset]) -> LoadedDataset:
    """The region that has the very images and responses of the record."""
    digest = record.descriptions["dataset"].get("digest", result.attrs.get("dataset_digest"))
    for dataset in datasets:
        is_same = dataset.key == digest or dataset_identity(dataset).matches(record.identities["dataset"], "dataset")
        if is_same and np.isin(result["held_out_stimulus"].values.astype(str), dataset.recording.stimulus_ids).all():
            return dataset
    raise UsageError(f"The result was scored on {record.names[1]!r}, whose images, ids or responses are not these.")


def _require_matching(result: xr.Dataset, recording: Recording) -> None:
    """Refuse predictions that cannot be matched to the data, as after a result was sorted or selected from."""
    if twice := first_repeated(recording.stimulus_ids.tolist()):
        raise DataError(f"Predictions are stored by stimulus id, but several stimuli have the id {twice!r}.")
    if "pair" in result["predicted"].dims:
        tested = result["held_out_stimulus"].values.astype(str)
        in_order = recording.stimulus_ids[np.isin(recording.stimulus_ids, tested)]
        is_whole = np.array_equal(tested, in_order) and result.sizes["pair"] == math.comb(len(tested), 2)
    else:
        assert recording.unit_ids is not None
        is_whole = result["unit"].values.tolist() == recording.unit_ids.tolist()
    if not is_whole:
        raise UsageError("The result's units or stimuli are not the recording's, in its order. Give the whole result.")


def _pair_metric(record: Record, metric: Metric | str | None, registry: Registry) -> SimilarityMetric:
    name = record.names[2]
    if metric is None and name not in registry.names("metrics"):
        raise UsageError(f"The result's metric, {name!r}, is not in the registry. Give it as metric.")
    loaded = LoadedMetric.of(metric or name, registry)
    if loaded.entry and not loaded.identity.matches(record.identities["metric"], "metric"):
        raise UsageError(f"The metric {loaded.name!r} is not the one that the result was scored under.")
    if not isinstance(loaded.metric, SimilarityMetric):
        raise UsageError(f"The result is of a metric on pairs of stimuli, and {loaded.name!r} is not one.")
    return loaded.metric


def _labels(categories: Any, recording: Recording) -> np.ndarray:
    if categories is None:
        if recording.categories is None:
            raise UsageError("The recording has no categories. Give a label for each stimulus, as categories.")
        return recording.categories
    if isinstance(categories, str):
        raise UsageError(f"categories is the single text {categories!r}. Give a label for each stimulus.")
    if isinstance(categories, xr.DataArray):
        categories = categories.to_series()
    has_ids = isinstance(categories, pd.Series) and not categories.index.equals(pd.RangeIndex(len(categories)))
    if has_ids or isinstance(categories, Mapping):
        by_id = pd.Series(categories)
        try:
            rows = recording.rows_by_id(np.array(as_texts(by_id.index)))
        except DataError as error:
            raise DataError(f"The categories do not fit the stimuli. {error}") from error
        first_images = np.unique(recording.picture_stimulus, return_index=True)[1]
        categories = by_id.to_numpy()[rows[first_images]]
    return as_labels(categories, recording.n_stimuli, "categories")
