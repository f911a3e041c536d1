"""The overall rank on a named suite, and how far the metrics agree. Real data and scoring metrics only."""

from collections import Counter
from collections.abc import Mapping
from itertools import product

import numpy as np
import xarray as xr

from calcarine.results.ranks import Contest, contenders
from calcarine.results.store import Names, Record

LEAST_MODELS_TO_AGREE = 3
VARIABLES = ("rank", "rank_low", "rank_high", "mean_rank", "coverage")


def overall_ranks(
    board: xr.Dataset, records: Mapping[Names, Record], suites: Mapping[str, Mapping[str, list[str]]]
) -> xr.Dataset:
    """By (suite, model): `VARIABLES`. Only a model with a coverage of 1 is ranked, and only among such models."""
    models = board["model"].values.tolist()
    arrays = {name: np.full((len(suites), len(models)), np.nan) for name in VARIABLES}
    counts = []
    for row, suite in enumerate(suites.values()):
        weights = _column_weights(board, suite["datasets"], suite["metrics"])
        counts.append(len(weights))
        if not weights:
            continue
        scored = Counter(place for column in weights for place, _ in contenders(records, models, *column))
        arrays["coverage"][row] = [scored[place] / len(weights) for place in range(len(models))]
        if complete := sorted(place for place, count in scored.items() if count == len(weights)):
            for name, values in _rank([models[place] for place in complete], weights, records).items():
                arrays[name][row, complete] = values
    metrics = board["metric"].values[board["direction"].values != "descriptive"]
    return xr.Dataset(
        {name: (("suite", "model"), array) for name, array in arrays.items()}
        | {"columns": ("suite", np.array(counts, int)), "agreement": _agreement(board.sel(metric=metrics))},
        {
            "suite": np.array(list(suites), str),
            "model": board["model"].values,
            "reduce": ("model", board["reduce"].values),
        }
        | {name: np.array(metrics, str) for name in ("metric", "other_metric")},
        board.attrs,
    )


def _column_weights(board: xr.Dataset, datasets: list[str], metrics: list[str]) -> dict[tuple[str, str], float]:
    """Regions weigh the same, as do the datasets of a region and the metrics that apply to a dataset."""
    region_of = dict(zip(board["dataset"].values, board["region"].values, strict=True))
    simulated = set(board["dataset"].values[board["simulated"].values])
    descriptive = set(board["metric"].values[board["direction"].values == "descriptive"])

    def applies(dataset: str, metric: str) -> bool:
        if dataset not in region_of or metric not in board["metric"].values:
            return True
        statuses = set(board["status"].sel(dataset=dataset, metric=metric).values)
        return "ok" in statuses or "not-applicable" not in statuses

    columns = [
        (dataset, metric)
        for dataset, metric in product(datasets, metrics)
        if dataset not in simulated and metric not in descriptive and applies(dataset, metric)
    ]
    metric_counts = Counter(dataset for dataset, _ in columns)
    regions = {dataset: region_of.get(dataset, "").casefold() or f"of {dataset}" for dataset in metric_counts}
    dataset_counts = Counter(regions.values())
    return {
        (dataset, metric): 1 / (len(dataset_counts) * dataset_counts[regions[dataset]] * metric_counts[dataset])
        for dataset, metric in columns
    }


def _rank(
    models: list[str], weights: dict[tuple[str, str], float], records: Mapping[Names, Record]
) -> dict[str, np.ndarray]:
    mean, best, worst = np.zeros((3, len(models)))
    for column, weight in weights.items():
        contest = Contest.among([records[model, *column] for model in models])
        ranks = contest.ranks()
        mean += weight * (ranks["rank"] + ((contest.lead == 0).sum(1) - 1) / 2)
        best += weight * ranks["rank_low"]
        worst += weight * ranks["rank_high"]
    # One model is surely ahead of another only if it is even with its own worst ranks and the other's best.
    ahead = worst[:, None] < best - 1e-9
    return {
        "mean_rank": mean,
        "rank": 1 + (mean[:, None] < mean - 1e-9).sum(0),
        "rank_low": 1 + ahead.sum(0),
        "rank_high": len(models) - ahead.sum(1),
    }


def _agreement(board: xr.Dataset) -> tuple[tuple[str, str], np.ndarray]:
    """Kendall's tau between two metrics' orders of the models, averaged over the real datasets that have both."""
    ranks = board["rank"].values[:, ~board["simulated"].values]
    total, count = np.zeros((2, ranks.shape[2], ranks.shape[2]))
    for dataset in ranks.transpose(1, 2, 0):
        first, second = np.triu_indices(dataset.shape[1], 1)
        signs = np.sign(dataset[:, first] - dataset[:, second])
        present, signs = np.isfinite(signs).astype(float), np.nan_to_num(signs)
        untied = np.abs(signs) @ present.T
        scale = np.sqrt(untied * untied.T)
        usable = (present @ present.T >= LEAST_MODELS_TO_AGREE) & (scale > 0)
        total[usable] += (signs @ signs.T)[usable] / scale[usable]
        count += usable
    return ("metric", "other_metric"), np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)
