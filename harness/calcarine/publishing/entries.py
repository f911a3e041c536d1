"""The models, datasets, columns and suites of a leaderboard, in the form that pages and tables show."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from calcarine.publishing.filenames import slug
from calcarine.results.tables import MISSING, interval_text, model_label, rank_text

BASELINE_OBJECTIVES = ("none", "untrained")


def rank_range(low: float, high: float) -> str:
    return rank_text(low, high).replace("-", "\N{EN DASH}")


@dataclass(frozen=True, eq=False)
class Entry:
    """A model, dataset or metric. `facts` are its coordinates on the board, without the axis's prefix."""

    name: str
    facts: dict[str, Any]

    @cached_property
    def slug(self) -> str:
        return slug(self.name)


class Model(Entry):
    @property
    def baseline(self) -> bool:
        return self.facts["objective"] in BASELINE_OBJECTIVES

    @property
    def label(self) -> str:
        return model_label(self.name, self.facts["reduce"]) + " (baseline)" * self.baseline


class Dataset(Entry):
    @property
    def simulated(self) -> bool:
        return self.facts["simulated"]

    @property
    def details(self) -> str:
        facts = (self.facts[key] for key in ("species", "region", "method"))
        return ", ".join(fact for fact in facts if fact and not (self.simulated and fact == "simulated"))


@dataclass(frozen=True)
class Score:
    value: float
    low: float
    high: float

    @property
    def text(self) -> str:
        return f"{self.value:z.3f}"

    @property
    def interval(self) -> str:
        return interval_text(self.low, self.high)


@dataclass(frozen=True)
class Cell:
    """`leads` where no rival is shown to be better. `curve` is each layer's value on the raw scale."""

    model: Model
    status: str
    reason: str
    score: Score | None = None
    rank: float = math.nan
    ranks: str = ""
    group: str = ""
    leads: bool = False
    layer: str = ""
    curve: list[tuple[str, float]] = field(default_factory=list)

    @property
    def missing(self) -> str:
        return MISSING[self.status]


@dataclass(frozen=True, eq=False)
class Column:
    """One dataset and metric with at least one score. All its scores are on one scale."""

    dataset: Dataset
    metric: Entry
    title: str
    scale: str
    scale_in_full: str
    ceiling: float
    ceiling_low: float
    peers: Score | None
    notes: list[str]
    cells: dict[Model, Cell]

    @property
    def direction(self) -> str:
        return self.metric.facts["direction"]

    @cached_property
    def ranked(self) -> int:
        return sum(bool(cell.ranks) for cell in self.cells.values())

    @cached_property
    def in_order(self) -> list[Cell]:
        """The best first, and those with no score last."""
        return sorted(self.cells.values(), key=lambda cell: (cell.score is None, cell.rank if cell.ranks else 0))


@dataclass(frozen=True)
class Standing:
    """`ranks` is empty unless the model has every score of the suite."""

    model: Model
    rank: float
    ranks: str
    mean_rank: float
    scored: int
    leads: bool


@dataclass(frozen=True)
class Suite:
    name: str
    datasets: list[str]
    metrics: list[str]
    columns: int
    standings: dict[Model, Standing]

    @property
    def slug(self) -> str:
        return slug(self.name)

    @property
    def ranked(self) -> int:
        return sum(bool(standing.ranks) for standing in self.standings.values())
