"""The leaderboard's entries, columns and verdicts, in the form that the terminal, LaTeX and the site all show."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import xarray as xr

from calcarine.contract.specs import ZERO_SHOT
from calcarine.errors import join_names
from calcarine.io import slug
from calcarine.results.overall import NOT_RANKED, SCORE_VARIABLES
from calcarine.results.ranks import rank_range_text
from calcarine.results.store import Record

Key = TypeVar("Key")
Value = TypeVar("Value")
MAX_NAMES = 5
APPROXIMATIONS = ["reduce", "precision"]
MISSING = {"not-applicable": "n/a", "unavailable": "unavailable", "failed": "failed", "not-run": "not run"}
SCALES = {
    "raw": "raw, with no ceiling",
    "descriptive": "descriptive, not a score",
    "unranked": "not ranked, as neither end is better",
}
OUTDATED = "outdated"
WITH_VALUE = ["ok", OUTDATED]


class BoardView:
    """A leaderboard in reading order: real data before simulated, and what is scored before what is only described.

    Its `columns` are the pairs of a dataset and a metric in which some model has a value.
    """

    def __init__(self, board: xr.Dataset) -> None:
        described = board["direction"] == "descriptive"
        only_described = (~board["status"].isin(WITH_VALUE) | described).all(["model", "metric"])
        datasets = np.lexsort((only_described.values, board["simulated"].values))
        board = board.isel(dataset=datasets, metric=np.argsort(described.values, kind="stable"))
        self.models = ModelView.along(board, "model")
        self.datasets = DatasetView.along(board, "dataset")
        self.metrics = EntryView.along(board, "metric")
        self.columns = []
        for dataset, metric in np.argwhere(board["status"].isin(WITH_VALUE).any("model").values):
            arrays = {str(name): board.variables[name].values[:, dataset, metric] for name in board.data_vars}
            self.columns.append(ColumnView(self.datasets[dataset], self.metrics[metric], self.models, arrays))

    def columns_of(self, dataset: "DatasetView") -> list["ColumnView"]:
        """The columns of one dataset, scores before descriptions."""
        return [column for column in self.columns if column.dataset is dataset]

    def columns_with_value(self, model: "ModelView") -> list["ColumnView"]:
        """The columns in which a model has a score, if only an outdated one."""
        return [column for column in self.columns if column.cells[model].score or column.cells[model].outdated]


@dataclass(frozen=True, eq=False)
class EntryView:
    """A model, dataset or metric. `facts` are its coordinates on the board, without the axis's prefix."""

    name: str
    facts: dict[str, Any]

    @classmethod
    def along(cls, data: xr.Dataset, axis: str) -> list[Self]:
        """A view of each name on one axis of the leaderboard or of the overall scores."""
        facts = {str(key).removeprefix(f"{axis}_"): array.values.tolist() for key, array in data[axis].coords.items()}
        return [cls(name, {key: facts[key][place] for key in facts}) for place, name in enumerate(facts[axis])]

    @cached_property
    def slug(self) -> str:
        return slug(self.name)


def marked_name(name: str, *descriptions: Mapping[str, Any]) -> str:
    """A model's name with any reduction and lower precision, or that of several with those that they share."""
    values = ({facts.get(key) for facts in descriptions} for key in APPROXIMATIONS)
    marks = ", ".join(mark for mark, *others in values if mark and not others)
    return f"{name} [{marks}]" if marks else name


def model_label(record: Record) -> str:
    """The marked name of a record's model."""
    return marked_name(record.names[0], record.descriptions.get("model", {}))


class ModelView(EntryView):
    """A model, with the label that marks a reduction, a lower precision or a baseline."""

    @property
    def baseline(self) -> bool:
        return self.facts["objective"] in ("none", "untrained")

    @property
    def trained(self) -> bool:
        """False for a baseline, and for a model of whose training nothing is known."""
        return not self.baseline and bool(self.facts["objective"] or self.facts["training"])

    @property
    def short_label(self) -> str:
        """The label, for where a baseline is marked in another way."""
        return marked_name(self.name, self.facts)

    @property
    def label(self) -> str:
        return f"{self.short_label} (baseline)" if self.baseline else self.short_label


class DatasetView(EntryView):
    """A dataset, with its species, region and method as `details`, and after its name as `title`."""

    @property
    def simulated(self) -> bool:
        return self.facts["simulated"]

    @property
    def details(self) -> str:
        facts = dict.fromkeys(self.facts[key] for key in ("species", "region", "method"))
        return ", ".join(fact for fact in facts if fact and not (self.simulated and fact == "simulated"))

    @property
    def title(self) -> str:
        facts = [*dict.fromkeys(self.facts[key] for key in ("species", "region", "method") if self.facts[key])]
        if self.simulated and "simulated" not in facts:
            facts.insert(0, "simulated")
        return f"{self.name} ({', '.join(facts)})" if facts else self.name


class ScoreView:
    """A value and the ends of its interval, as numbers and as text."""

    def __init__(self, value: float, low: float, high: float) -> None:
        self.value, self.low, self.high = value, low, high
        self.text, self.interval = f"{value:z.3f}", interval_text(low, high)


class CellView:
    """A model's score in a column, a region or a suite, from `values` that are named like the leaderboard's.

    Attributes:
        score: None unless the cell has a current score. `missing` then says in a word why not.
        was_run: False if no run has included it as it is now defined.
        outdated: The value of an outdated cell, whose scale may not be its column's.
        rank: Infinite if it is not ranked, so that it sorts last.
        ranks: The range of ranks that the data allow, as text. Empty if it is not ranked.
        leads: Whether it has rivals among the `n_scored` models with a score, and none is shown to be better.
        zero_shot: Whether the model chose among classes by their names, for this score or a part of it.
        pooled_r2: As text. Empty unless it is a regression that stored one.
    """

    def __init__(self, model: ModelView, values: dict[str, Any], n_scored: int) -> None:
        self.model, self.values, self.n_scored = model, values, n_scored
        self.reason, self.layer = values.get("reason", ""), values.get("best_layer", "")
        status, value = values["status"], ScoreView(values["score"], values["ci_low"], values["ci_high"])
        self.score = value if status == "ok" else None
        self.outdated = value if status == OUTDATED else None
        self.was_run = status != "not-run"
        self.missing = MISSING.get(status, status)
        low, high = values["rank_low"], values["rank_high"]
        self.ranks = rank_range_text(low, high)
        self.rank = values["rank"] if self.ranks else math.inf
        self.leads = bool(n_scored > 1 and low == 1)
        self.zero_shot = bool(values.get("zero_shot", self.layer == ZERO_SHOT))
        self.pooled_r2 = f"{r2:z.3f}" if math.isfinite(r2 := values.get("pooled_r2", math.nan)) else ""

    @property
    def scale(self) -> str:
        """Its scale, for a reader. A formula in `r` or `raw` over `ceiling` is typeset (docs/publishing.md)."""
        scale = self.values["scale"]
        if formula := re.fullmatch(r"\(?(r|raw)(2?/ceiling|2/ceiling2|/ceiling\)2)", scale):
            sign = f"sign({formula[1]}) " if "2" in scale else ""
            return sign + scale.replace("/", " / ").replace("2", "²")
        return SCALES.get(scale, scale)

    @property
    def scale_in_full(self) -> str:
        """Its scale, its ceiling, and whether lower is better."""
        text = self.scale
        if math.isfinite(self.values["ceiling"]):
            text += f", ceiling {self.values['ceiling']:z.3f}"
        if math.isfinite(self.values["ceiling_low"]):
            text += f" (lower bound {self.values['ceiling_low']:z.3f})"
        return text + ("; lower is better" if self.values["direction"] == "lower" else "")


class ColumnView:
    """One dataset and metric with at least one score, if only an outdated one. `arrays` hold its variables by model.

    Attributes:
        cells: By model. `in_order` has them from the best, and `ranked` counts those with a rank.
        scale, scale_in_full: Those of all its current scores.
        peers: The other subjects, scored as if they were a model.
        has_pooled_r2: Whether any cell has one.
        outdated_notes: Sentences on why some scores are outdated, and on their scale.
    """

    def __init__(
        self, dataset: DatasetView, metric: EntryView, models: list[ModelView], arrays: dict[str, np.ndarray]
    ) -> None:
        self.dataset, self.metric, self.arrays, self.direction = dataset, metric, arrays, metric.facts["direction"]
        self.quantity = "Value" if self.direction in NOT_RANKED else "Score"
        self.notes = list(filter(None, dict.fromkeys(arrays["note"])))
        self.cells: dict[ModelView, CellView] = {}
        n_scored = arrays["status"].tolist().count("ok")
        for row, model in enumerate(models):
            values = {name: array.item(row) for name, array in arrays.items()}
            self.cells[model] = CellView(model, values | {"direction": self.direction}, n_scored)
        cells = self.cells.values()
        self.ranked = sum(bool(cell.ranks) for cell in cells)
        self.has_pooled_r2 = any(cell.pooled_r2 for cell in cells)
        # Outdated scores follow the current ones, and cells with no score come last.
        self.in_order = sorted(cells, key=lambda cell: (not cell.score, not cell.outdated, cell.rank))

        self.scale = self.scale_in_full = "outdated scores only"
        self.peers: ScoreView | None = None
        if first := next((cell for cell in cells if cell.score), None):
            self.scale, self.scale_in_full = first.scale, first.scale_in_full
            if math.isfinite(first.values["peers"]):
                self.peers = ScoreView(*(first.values[name] for name in ("peers", "peers_ci_low", "peers_ci_high")))
        by_cause = grouped(((cell.reason, cell.scale_in_full), cell.model.name) for cell in cells if cell.outdated)
        self.outdated_notes = [
            f"Outdated and not ranked, under {metric.name}: {join_names(names)} (scale: {scale}). {reason}"
            for (reason, scale), names in by_cause.items()
        ]


class Standing(NamedTuple):
    """A model on a suite. A cell has a score only if the model has the headline score of each of its datasets."""

    overall: CellView
    regions: list[CellView]
    mean_rank: float
    n_scores: int

    @property
    def zero_shot(self) -> bool:
        return any(cell.zero_shot for cell in self.regions)


class Verdict:
    """The outcome of some suites that have the same headline columns, and so the same scores.

    Attributes:
        values: The arrays of `overall.nc` for the first suite, `name`. A row is a model's place in them.
        regions: The headings of the suite's regions, by their places along `region`. Those of the overall score come
            first, and `beside` has the places of the others.
        standings: Of the models with any headline score: the `ranked` rows from the best, then the rest by coverage.
    """

    def __init__(self, overall: xr.Dataset, suites: list[str], models: list[ModelView]) -> None:
        self.suites, self.name, self.slug = suites, suites[0], slug(suites[0])
        self.title = f"Overall, on {suites_text(suites)}"
        self.values = {str(name): array.values for name, array in overall.sel(suite=self.name).variables.items()}
        self.models, self.labels = models, [model.label for model in models]
        self.n_columns = int(self.values["columns"])
        places, is_counted = np.flatnonzero(self.values["region_direction"] != ""), self.values["region_in_overall"]
        self.beside = places[~is_counted[places]].tolist()
        self.regions = {place: self._heading(place) for place in [*places[is_counted[places]].tolist(), *self.beside]}
        coverage, rank = self.values["coverage"], self.values["rank"]
        order = [row for row in np.lexsort((-coverage, rank)).tolist() if coverage[row] > 0]
        self.ranked = [row for row in order if np.isfinite(rank[row])]
        self.standings = {models[row]: self.standing(row) for row in order}

    def _heading(self, place: int) -> str:
        marks = {
            "not counted": place in self.beside,
            "lower is better": self.values["region_direction"][place] == "lower",
        }
        remark = ", ".join(mark for mark, holds in marks.items() if holds)
        return f"{self.values['region'][place]} ({remark})" if remark else str(self.values["region"][place])

    def standing(self, row: int) -> Standing:
        """The scores of the model in this row."""

        def cell(prefix: str, *region: int) -> CellView:
            by_model = {name: self.values[prefix + name].T[region] for name in SCORE_VARIABLES}
            scored = np.isfinite(by_model["score"])
            values = {name: array.item(row) for name, array in by_model.items()}
            values["zero_shot"] = bool(region) and self.values["region_zero_shot"][row, region[0]]
            return CellView(self.models[row], values | {"status": "ok" if scored[row] else "not-run"}, scored.sum())

        regions = [cell("region_", place) for place in self.regions]
        n_scores = round(self.values["coverage"][row] * self.n_columns)
        return Standing(cell(""), regions, self.values["mean_rank"][row], n_scores)

    @cached_property
    def text(self) -> str:
        """Sentences on who leads, whom it beats, how many pairs are told apart, and whether one dataset decides it."""
        if not self.ranked:
            return "No model has every headline score, so none has an overall score."
        first, *others = self.ranked
        name, beats = self.labels[first], self.values["beats"]
        interval = interval_text(self.values["ci_low"][first], self.values["ci_high"][first])
        score = f"{self.values['score'][first]:z.3f} {interval}"
        if not others:
            return f"{name} scores {score}. No other model has every headline score."

        beaten = [self.labels[row] for row in others if beats[first, row]]
        tied = [self.labels[row] for row in others if not beats[first, row]]
        shares_first = self.values["rank"][others[0]] == 1

        def named(models: list[str]) -> str:
            if len(models) <= MAX_NAMES:
                return join_names(models, MAX_NAMES)
            if len(models) == len(others):
                return f"all {len(others)} other models"
            return f"{len(models)} of the other {len(others)} models"

        if not tied:
            lead = f"{name} leads, with {score}. It is shown to beat {named(beaten)}."
        else:
            lead = f"{name} {'shares' if shares_first else 'has'} the best score, {score}, "
            lead += f"but the data cannot tell it from {named(tied)}."
            if beaten:
                rest = named(beaten) if len(beaten) <= MAX_NAMES else f"the remaining {len(beaten)}"
                lead += f" It is shown to beat {rest}."
        pairs = counted(len(self.ranked) * len(others) // 2, "pair")
        told_apart = f"The data tell apart {int(beats.sum()):,} of {pairs}."
        return " ".join(filter(None, [lead, told_apart, self.left_out, self._leaders_beside()]))

    def _leaders_beside(self) -> str:
        leaders = []
        for place in self.beside:
            ranks, region = self.values["region_rank"][:, place], self.values["region"][place]
            if np.isfinite(ranks).sum() > 1:
                best = int(np.nanargmin(ranks))
                ties = int(self.values["region_rank_high"][best, place]) - 1
                tied = f" (tied with {counted(ties, 'other')})" if ties else ""
                leaders.append(f"{self.labels[best]} is first on {region}{tied}")
        return f"Beside the overall score, {join_names(leaders)}." if leaders else ""

    @property
    def left_out(self) -> str:
        """A sentence on who is first with any one dataset left out. Empty if there is none to leave out."""
        ranks, first = self.values["rank_without"], self.ranked[0]
        if np.isnan(ranks[first]).all():
            return ""
        datasets_by_leader = grouped(
            (self.labels[int(np.nanargmin(ranks[:, place]))], self.values["dataset"][place])
            for place in np.flatnonzero(ranks[first] > 1)
        )
        if not datasets_by_leader:
            return f"{self.labels[first]} stays first with any one dataset left out."
        changes = [f"{model} is first without {' or '.join(names)}" for model, names in datasets_by_leader.items()]
        if (count := (ranks[first] > 1).sum()) > MAX_NAMES:
            changes = [f"it changes without any one of {count} of the {self.n_columns}"]
        return f"The first place depends on the datasets: {join_names(changes, MAX_NAMES)}."

    def placing(self, model: str) -> list[str]:
        """Lines on one model: its place, its regions' scores, and by name whom it beats, loses to or is tied with."""
        row = self.values["model"].tolist().index(model)
        overall, regions, _, n_scores = self.standing(row)

        def place(cell: CellView, score: ScoreView) -> str:
            allowed = f" (the data allow {cell.ranks})" if "-" in cell.ranks else ""
            return f"{score.text} {score.interval}, place {cell.rank:.0f} of {cell.n_scored}{allowed}"

        by_region = zip(self.regions.values(), regions, strict=True)
        lines = [f"  {region}: {place(cell, cell.score)}" for region, cell in by_region if cell.score]
        if not overall.score:
            return [f"{model} has {n_scores} of the {self.n_columns} headline scores, and so no overall place.", *lines]
        wins, losses = self.values["beats"][row], self.values["beats"][:, row]
        for outcome, holds in {"Beats": wins, "Loses to": losses, "Cannot be told from": ~(wins | losses)}.items():
            others = [self.labels[other] for other in self.ranked if holds[other] and other != row]
            lines.append(f"  {outcome}: {', '.join(others) or 'none'}")
        return [f"{model} scores {place(overall, overall.score)}.", *lines]

    @cached_property
    def notes(self) -> list[str]:
        """Sentences on what the numbers of the table are."""
        values, contents = self.values, []
        for region in values["region"][list(self.regions)]:
            metrics = Counter(filter(None, values["headline"][values["dataset_region"] == region]))
            counts = [f"{metric} on {counted(count, 'dataset')}" for metric, count in metrics.items()]
            contents.append(f"{region}: {', '.join(counts)}")
        lower = "; lower is better" if values["direction"] == "lower" else ""
        notes = [
            f"Scale: raw, with no ceiling{lower}. A region's score is the mean of its real datasets under their "
            f"headline metric ({'; '.join(contents)}). "
            "The overall score is the mean of the brain regions, weighted equally."
        ]
        if negated := join_names(values["dataset"][values["weight"] < 0].tolist()):
            notes.append(f"Lower is better on {negated}, which the overall score subtracts: it mixes scales.")
        if beside := join_names(values["region"][self.beside].tolist()):
            notes.append(f"Shown beside the overall score, and not part of it: {beside}.")
        if np.isnan(values["region_score"][np.ix_(self.ranked, self.beside)]).any():
            notes.append("A region is blank for a model that lacks one of its scores, such as one with no classifier.")
        by_name = (standing.overall.model.name for standing in self.standings.values() if standing.zero_shot)
        if zero_shot := join_names(list(by_name)):
            notes.append(f"Zero-shot, choosing among classes by their names: {zero_shot}.")
        suite = self.name if len(self.suites) > 1 else "the suite"
        second = f"The mean rank is a second opinion, from each metric of {suite} that all ranked models have."
        return [*notes, f"Only a model with every headline score is ranked. {second}"]


def verdicts(overall: xr.Dataset, models: list[ModelView] | None = None) -> list[Verdict]:
    """A verdict for each set of headline columns on which some model has a score. A site passes its own `models`."""
    alike = grouped(zip(map(tuple, overall["headline"].values), overall["suite"].values.tolist(), strict=True))
    candidates = [Verdict(overall, suites, models or ModelView.along(overall, "model")) for suites in alike.values()]
    return [verdict for verdict in candidates if verdict.standings]


def interval_text(low: float, high: float) -> str:
    """An interval as "[0.100, 0.200]", or nothing for NaN."""
    return f"[{low:z.3f}, {high:z.3f}]" if math.isfinite(low) else ""


def counted(count: int, noun: str) -> str:
    """A number with its noun, as "1 cell" or "2 cells"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def suites_text(suites: Sequence[str]) -> str:
    """Some suites' names, as "the suite a" or "the suites a and b"."""
    return f"the suite{'s' * (len(suites) > 1)} {join_names(suites)}"


def grouped(pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    """The values of (key, value) pairs by their keys, in the order in which those first come."""
    groups: dict[Key, list[Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
