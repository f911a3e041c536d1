"""Ranks that say only what the data can tell apart, from paired tests with Holm's correction (docs/ranks.md)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from scipy import special

from calcarine.results.store import AXES, Names, Record
from calcarine.scoring.intervals import LEVEL, Estimate, critical_value, paired_errors

ROUNDING_TOLERANCE = 1e-5  # two runs of one model can differ by this much


@dataclass(frozen=True)
class PairedTests:
    """All paired comparisons among some models on one score. Matrices are (model, other model)."""

    lead: np.ndarray  # the difference in raw, positive where the first is better
    error: np.ndarray  # its standard error
    dof: np.ndarray

    @classmethod
    def among(cls, records: Sequence[Record]) -> "PairedTests":
        """The tests among the records of one dataset and metric."""
        estimates = [Estimate.from_json(record.summary["estimate"]) for record in records]
        return cls(leads(signed_raws(records)), *paired_errors(estimates))

    @cached_property
    def margin(self) -> np.ndarray:
        """Half the width of the lead's 95% interval."""
        return self.error * critical_value(self.dof)

    @cached_property
    def p_values(self) -> np.ndarray:
        """The two-sided p of each pair by Student's t, with no correction."""
        upper = np.triu_indices(len(self.lead), 1)
        p_values = np.ones(self.lead.shape)
        p_values[upper] = 2 * special.stdtr(self.dof[upper], -np.abs(self.lead[upper]) / (self.error[upper] + 1e-12))
        return np.minimum(p_values, p_values.T)

    @cached_property
    def p_adjusted(self) -> np.ndarray:
        """The p of each pair, with Holm's correction over all pairs."""
        upper = np.triu_indices(len(self.lead), 1)
        adjusted = np.ones(self.lead.shape)
        adjusted[upper] = holm(self.p_values[upper])
        return np.minimum(adjusted, adjusted.T)

    def beats(self) -> np.ndarray:
        """True where the first model is better, with Holm's correction over all pairs."""
        return (self.p_adjusted < 1 - LEVEL) & (self.lead > 0)

    def ranks(self) -> dict[str, np.ndarray]:
        """Each model's `rank`, the range `rank_low` to `rank_high` that the tests allow, and its `tie_group`."""
        beats, rank = self.beats(), ranks_by_lead(self.lead)
        groups = _tie_groups(np.argsort(rank, kind="stable"), beats)
        return {"rank": rank, "rank_low": 1 + beats.sum(0), "rank_high": len(beats) - beats.sum(1), "tie_group": groups}


def rank_variables(board: xr.Dataset, records: Mapping[Names, Record]) -> dict[str, tuple]:
    """The leaderboard's variables of `PairedTests.ranks`, within each dataset and metric."""
    models, datasets, metrics = (board[axis].values.tolist() for axis in AXES)
    arrays = {name: np.full(board["score"].shape, np.nan) for name in ("rank", "rank_low", "rank_high", "tie_group")}
    for column in np.ndindex(len(datasets), len(metrics)):
        if scored := rankable(records, models, datasets[column[0]], metrics[column[1]]):
            for name, values in PairedTests.among(list(scored.values())).ranks().items():
                arrays[name][(list(scored), *column)] = values
    return {name: (AXES, array) for name, array in arrays.items()}


def rankable(records: Mapping[Names, Record], models: Sequence[str], dataset: str, metric: str) -> dict[int, Record]:
    """The records of a column that have a score to rank, by their places in `models`. An outdated score is not one."""
    column = enumerate(records.get((model, dataset, metric)) for model in models)
    current = {row: record for row, record in column if record and record.status == "ok"}
    return {row: record for row, record in current.items() if record.summary.get("estimate")}


def signed_raws(records: Sequence[Record]) -> np.ndarray:
    """The `raw` of each record of one column, negated where lower is better."""
    raws = np.array([np.mean(record.summary["estimate"]["values"]) for record in records])
    return -raws if records[0].descriptions["metric"]["direction"] == "lower" else raws


def leads(values: np.ndarray) -> np.ndarray:
    """The (model, other model) differences, with 0 for what rounding alone could give."""
    lead = values[:, None] - values
    return np.where(np.abs(lead) < ROUNDING_TOLERANCE, 0, lead)


def rank_range_text(low: float, high: float, between: str = "-") -> str:
    """A range of ranks as it is shown, such as "1-3", or "2" if it is one place. It is empty for no rank."""
    return "" if np.isnan(low) else f"{low:.0f}" if low == high else f"{low:.0f}{between}{high:.0f}"


def ranks_by_lead(lead: np.ndarray) -> np.ndarray:
    """Each model's rank: 1 plus the number of models that are ahead of it."""
    return 1 + (lead < 0).sum(1)


def holm(p_values: np.ndarray) -> np.ndarray:
    """The p-values, adjusted by Holm's step-down method."""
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
