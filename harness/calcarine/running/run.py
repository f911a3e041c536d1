"""Evaluate every combination into a results folder. One cell's failure costs only that cell."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import xarray as xr

from calcarine.compute import Compute
from calcarine.disk import writing
from calcarine.errors import CalcarineError, NotApplicableError, UnavailableError, UsageError, explain
from calcarine.models.loading import check_model_options, load_model
from calcarine.options import bind_options
from calcarine.registry import Choice
from calcarine.results.leaderboard import write_leaderboard
from calcarine.results.store import AXES, Identity, Names, Record, Status, Store, summarise
from calcarine.running.job import Cell, Job
from calcarine.running.ready import (
    DatasetOptions,
    Description,
    ReadyDataset,
    ReadyMetric,
    ReadyModel,
    describe,
    load_recording,
    ready_regions,
)

logger = logging.getLogger("calcarine")


@dataclass(frozen=True)
class Unready:
    """A model, dataset or metric that did not load."""

    name: str
    description: Description
    error: Exception


AnyModel = ReadyModel | Unready
AnyDataset = ReadyDataset | Unready
AnyMetric = ReadyMetric | Unready


class Run:
    """`outcomes` is what became of each cell in this run, and `reused` counts those found in the store."""

    def __init__(self, selection: dict[str, list[Choice]], store: Store, compute: Compute) -> None:
        self.selection, self.store, self.compute = selection, store, compute
        self.earlier = store.records()
        self.outcomes: dict[Names, Record] = {}
        self.reused = 0
        self.advance: Callable[[int], None] = lambda _: None

    def execute(self) -> xr.Dataset:
        """Returns the leaderboard of the whole folder, which is written even if the run is interrupted."""
        for choice in self.selection["models"]:
            _check(partial(check_model_options, choice))
        for choice in self.selection["datasets"]:
            _check(partial(bind_options, choice, DatasetOptions))
        metrics = [_attempt(choice, ReadyMetric.load) for choice in self.selection["metrics"]]
        datasets = self._load_datasets()
        with writing(self.store.folder):
            self.store.folder.mkdir(parents=True, exist_ok=True)
        try:
            total = len(self.selection["models"]) * len(datasets) * len(metrics)
            with self.compute.task("cells", total) as self.advance:
                for choice in self.selection["models"]:
                    self._run_model(self._load_model(choice), datasets, metrics)
        finally:
            board = write_leaderboard(self.store)
        return board

    def _load_datasets(self) -> list[AnyDataset]:
        def load(choice: Choice) -> list[ReadyDataset]:
            return ready_regions(choice.name, load_recording(choice), describe(choice), self.compute)

        datasets: dict[str, AnyDataset] = {}
        with self.compute.task("datasets", len(self.selection["datasets"])) as advance:
            for choice in self.selection["datasets"]:
                loaded = _attempt(choice, load)
                for dataset in loaded if isinstance(loaded, list) else [loaded]:
                    rival = datasets.setdefault(dataset.name, dataset)
                    if getattr(rival, "identity", None) != getattr(dataset, "identity", None):
                        raise UsageError(f"Two datasets are named {dataset.name!r}; one is a region of another.")
                advance(1)
        return list(datasets.values())

    def _load_model(self, choice: Choice) -> AnyModel:
        try:
            with self.compute.task(f"{choice.name}: weights", 1):
                return ReadyModel(choice.name, load_model(choice), describe(choice), self.compute)
        except Exception as error:
            return Unready(choice.name, describe(choice), error)

    def _run_model(self, model: AnyModel, datasets: Sequence[AnyDataset], metrics: Sequence[AnyMetric]) -> None:
        jobs: dict[str, list[Cell]] = {}
        unscored: list[tuple[AnyDataset, AnyMetric, Exception]] = []
        for dataset in datasets:
            reader = None
            for metric in metrics:
                try:
                    if isinstance(dataset, Unready):
                        raise dataset.error
                    if isinstance(metric, Unready):
                        raise metric.error
                    dataset.target.require(metric.metric.needs)
                    if isinstance(model, Unready):
                        raise model.error
                    reader = reader or model.reader(dataset)
                    jobs.setdefault(reader.key, []).append(Cell(model, dataset, metric, reader))
                except Exception as error:
                    unscored.append((dataset, metric, error))

        identity = None
        if isinstance(model, ReadyModel):
            own = (record.identities.get("model") for names, record in self.earlier.items() if names[0] == model.name)
            identity = model.identity({sizes for earlier in own if earlier for sizes in earlier.probes})
        for dataset, metric, failure in unscored:
            self._record((model, dataset, metric), identity, failure)
        for cells in jobs.values():
            self._run_job(cells, identity)

    def _run_job(self, cells: list[Cell], identity: Identity | None) -> None:
        missing = []
        for cell in cells:
            if found := self.store.find_cell(cell.key, cell.probes):
                self.reused += 1
                self._record((cell.model, cell.dataset, cell.metric), identity, found)
            else:
                missing.append(cell)
        with Job(missing, self.compute) as job:
            for cell in missing:
                outcome: tuple[str, xr.Dataset] | Exception
                try:
                    result = job.score(cell)
                    outcome = self.store.write_cell(cell.key, cell.probes, result), result
                except Exception as error:
                    outcome = error
                self._record((cell.model, cell.dataset, cell.metric), identity, outcome)

    def _record(
        self,
        parts: tuple[AnyModel, AnyDataset, AnyMetric],
        model_identity: Identity | None,
        outcome: tuple[str, xr.Dataset] | Exception,
    ) -> None:
        model, dataset, metric = parts
        names = (model.name, dataset.name, metric.name)
        known = (model_identity, getattr(dataset, "identity", None), getattr(metric, "identity", None))
        identities = {axis: identity for axis, identity in zip(AXES, known, strict=True) if identity}
        descriptions = {axis: part.description for axis, part in zip(AXES, parts, strict=True)}
        if isinstance(outcome, Exception):
            if not isinstance(outcome, CalcarineError):
                logger.debug("%s failed", " / ".join(names), exc_info=outcome)
            record = Record(names, _status_of(outcome), explain(outcome), identities, descriptions)
        else:
            record = Record(names, "ok", "", identities, descriptions, outcome[0], summarise(outcome[1]))
        self.outcomes[names] = record
        if not _outlives(self.earlier.get(names), record):
            self.store.write_record(record)
        self.advance(1)


def _outlives(earlier: Record | None, new: Record) -> bool:
    """A score stays when its data or weights are merely out of reach, unless anything about it has changed."""
    return (
        earlier is not None
        and (earlier.status, new.status) == ("ok", "unavailable")
        and all(earlier.descriptions[at]["definition"] == new.descriptions[at]["definition"] for at in AXES)
        and all(identity.matches(earlier.identities[at]) for at, identity in new.identities.items())
    )


def _status_of(error: Exception) -> Status:
    if isinstance(error, NotApplicableError):
        return "not-applicable"
    return "unavailable" if isinstance(error, UnavailableError) else "failed"


def _check(check: Callable[[], Any]) -> None:
    """A wrong option stops the run before any work. A plugin that cannot be imported fails its own cells."""
    try:
        check()
    except UsageError:
        raise
    except Exception:
        return


def _attempt(choice: Choice, load: Callable[[Choice], Any]) -> Any:
    try:
        return load(choice)
    except UsageError:
        raise
    except Exception as error:
        return Unready(choice.name, describe(choice), error)
