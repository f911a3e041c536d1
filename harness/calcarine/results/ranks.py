"""Ranks that say only what the data can tell apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy import special

from calcarine.results.store import AXES, Names, Record
from calcarine.results.uncertainty import LEVEL, Estimate, critical_value, paired_errors

# Two runs of one model can differ by this much, through rounding alone.
SAME_WITHIN = 1e-5


@dataclass(frozen=True)
class Contest:
    """All paired comparisons among some models on one dataset and metric. Matrices are (model, other model)."""

    lead: np.ndarray  # the difference in raw, positive where the first is better
    margin: np.ndarray  # half the width of its 95% interval
    p_values: np.ndarray

    @classmethod
    def among(cls, records: Sequence[Record]) -> "Contest":
        estimates = [Estimate.from_json(record.summary["estimate"]) for record in records]
        raws = np.array([estimate.mean for estimate in estimates])
        if records[0].descriptions["metric"]["direction"] == "lower":
            raws = -raws
        lead = raws[:, None] - raws
        lead[np.abs(lead) < SAME_WITHIN] = 0
        error, dof = paired_errors(estimates)
        return cls(lead, error * critical_value(dof), 2 * special.stdtr(dof, -np.abs(lead) / (error + 1e-12)))

    def beats(self) -> np.ndarray:
        """Where the first model is better, with Holm's correction over all pairs."""
        upper = np.triu_indices(len(self.lead), 1)
        differs = np.zeros(self.lead.shape, bool)
        differs[upper] = holm(self.p_values[upper]) < 1 - LEVEL
        return (differs | differs.T) & (self.lead > 0)

    def ranks(self) -> dict[str, np.ndarray]:
        beats = self.beats()
        rank = 1 + (self.lead < 0).sum(1)
        return {
            "rank": rank,
            "rank_low": 1 + beats.sum(0),
            "rank_high": len(beats) - beats.sum(1),
            "tie_group": _tie_groups(np.argsort(rank, kind="stable"), beats),
        }


def holm(p_values: np.ndarray) -> np.ndarray:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def _tie_groups(order: np.ndarray, beats: np.ndarray) -> np.ndarray:
    """Down the table, a new group starts at the first model that a member of the current group beats."""
    groups, number, start = np.empty(len(order), int), 1, 0
    for place, model in enumerate(order):
        if beats[order[start:place], model].any():
            number, start = number + 1, place
        groups[model] = number
    return groups


def contenders(
    records: Mapping[Names, Record], models: Sequence[str], dataset: str, metric: str
) -> Iterator[tuple[int, Record]]:
    """The models that have a score to rank, with their places in `models`."""
    for place, model in enumerate(models):
        if (record := records.get((model, dataset, metric))) and record.summary.get("estimate"):
            yield place, record


def rank_variables(board: xr.Dataset, records: Mapping[Names, Record]) -> dict[str, tuple]:
    """`rank`, its interval `rank_low` to `rank_high`, and `tie_group`, within each dataset and metric."""
    models, datasets, metrics = (board[axis].values.tolist() for axis in AXES)
    arrays = {name: np.full(board["score"].shape, np.nan) for name in ("rank", "rank_low", "rank_high", "tie_group")}
    for column in np.ndindex(len(datasets), len(metrics)):
        if scored := dict(contenders(records, models, datasets[column[0]], metrics[column[1]])):
            for name, values in Contest.among(list(scored.values())).ranks().items():
                arrays[name][(list(scored), *column)] = values
    return {name: (AXES, array) for name, array in arrays.items()}
