"""What a run would do. Models and datasets are loaded, since cells are named by content; nothing is scored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from calcarine.errors import CalcarineError, explain
from calcarine.extraction.plan import plan_extraction, require_pair_memory
from calcarine.metric import SimilarityMetric
from calcarine.results.store import Names
from calcarine.running.grouping import group_cells
from calcarine.running.job import Cell
from calcarine.running.parts import Parts
from calcarine.running.run import Run
from calcarine.running.slots import Outcome, Slot


@dataclass(frozen=True)
class CellForecast:
    """`state` is `stored`, `features cached`, `to extract`, `refused`, or the status of a cell with no score."""

    names: Names
    state: str
    reason: str = ""


@dataclass(frozen=True)
class JobForecast:
    label: str
    passes: int
    memory_bytes: int
    disk_bytes: int


class Forecast:
    """`jobs` are those that would start, and `budget` is the memory that each may use."""

    def __init__(self, run: Run) -> None:
        self.store = run.store
        self.budget = (run.workers and run.workers.memory) or run.compute.memory
        self.compute = replace(run.compute, memory=self.budget)
        self.cells: list[CellForecast] = []
        self.jobs: list[JobForecast] = []
        parts = Parts(run.selection, run.compute)
        for choice in run.selection["models"]:
            grouping = group_cells(parts.model(choice), parts)
            for cells in grouping.jobs:
                self.cells += self._foresee(cells)
            for dataset, metric, error in grouping.unscored:
                outcome = Outcome.of(error, names := (choice.name, dataset.name, metric.name))
                self.cells.append(CellForecast(names, outcome.status, outcome.reason))

    def _foresee(self, cells: list[Cell]) -> Iterator[CellForecast]:
        missing = {}
        for cell in cells:
            if (slot := Slot.of(cell)).stored(self.store):
                yield CellForecast(slot.names, "stored")
                continue
            try:
                if isinstance(cell.metric.metric, SimilarityMetric):
                    counts = cell.dataset.description
                    require_pair_memory(counts["stimuli"], counts["subjects"], self.compute)
                missing[slot.names] = cell
            except CalcarineError as error:
                yield CellForecast(slot.names, "refused", explain(error))
        if not missing:
            return
        layers = list(dict.fromkeys(name for cell in missing.values() for name in cell.layers))
        with_features = any("features" in cell.metric.metric.needs for cell in missing.values())
        try:
            plan = plan_extraction(cells[0].reader, layers, with_features, self.compute)
        except CalcarineError as error:
            yield from (CellForecast(names, "refused", explain(error)) for names in missing)
            return
        label = f"{cells[0].model.name} on {', '.join(dict.fromkeys(dataset for _, dataset, _ in missing))}"
        self.jobs.append(JobForecast(label, len(plan.passes), plan.memory_bytes, plan.disk_bytes))
        for names, cell in missing.items():
            yield CellForecast(names, "features cached" if plan.cached.keys() >= {*cell.layers} else "to extract")
