"""Paired differences between two models."""

from pathlib import Path

import numpy as np
import xarray as xr

from calcarine.errors import UsageError, suggest
from calcarine.results.leaderboard import current_records
from calcarine.results.ranks import Contest, contenders, holm
from calcarine.results.uncertainty import LEVEL

NUMBERS = ("first", "second", "difference", "ci_low", "ci_high", "p_value", "p_adjusted")


def compare(first: str, second: str, folder: str | Path = "results") -> xr.Dataset:
    """The score of `first` less that of `second`, on each dataset and metric that both were scored on.

    `p_adjusted` has Holm's correction over those cells. `better` names the better model where it is below 0.05.
    """
    records = current_records(folder)
    models, datasets, metrics = (sorted(set(names)) for names in zip(*records, strict=True))
    for name in (first, second):
        if name not in models:
            raise UsageError(f"{folder} has no model {name!r}. {suggest(name, models)}")

    values = {name: np.full((len(datasets), len(metrics)), np.nan) for name in NUMBERS}
    ahead = np.full((len(datasets), len(metrics)), "", object)
    simulated = np.zeros(len(datasets), bool)
    for at in np.ndindex(ahead.shape):
        pair = [record for _, record in contenders(records, [first, second], datasets[at[0]], metrics[at[1]])]
        if len(pair) < 2:
            continue
        contest, (one, other) = Contest.among(pair), (record.summary for record in pair)
        difference, lead = one["score"] - other["score"], contest.lead[0, 1]
        # The test is on raw, which the shared ceiling turns into score. This is the slope between the two.
        slope = abs(difference / lead) if lead else 2 * abs(one["score"] / (one["raw"] or 1))
        margin = contest.margin[0, 1] * slope
        found = (one["score"], other["score"], difference, difference - margin, difference + margin)
        for name, value in zip(NUMBERS, (*found, contest.p_values[0, 1]), strict=False):
            values[name][at] = value
        ahead[at] = first if lead > 0 else second
        simulated[at[0]] = pair[0].descriptions["dataset"].get("simulated", False)

    tested = np.isfinite(values["p_value"])
    if not tested.any():
        raise UsageError(f"{first!r} and {second!r} have no score on the same dataset and metric in {folder}.")
    values["p_adjusted"][tested] = holm(values["p_value"][tested])
    dims = ("dataset", "metric")
    result = xr.Dataset(
        {name: (dims, array) for name, array in values.items()}
        | {"better": (dims, np.where(values["p_adjusted"] < 1 - LEVEL, ahead, ""))},
        {"dataset": datasets, "metric": metrics, "simulated": ("dataset", simulated)},
    )
    return result.isel(dataset=tested.any(1), metric=tested.any(0))
