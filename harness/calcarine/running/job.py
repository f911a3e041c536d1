"""A job: one model on one stimulus set, with every dataset and metric that share its forward pass."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

import xarray as xr

from calcarine.compute import Compute
from calcarine.extraction.extract import CachedLayers, extracted
from calcarine.extraction.plan import require_pair_memory
from calcarine.extraction.reader import Reader
from calcarine.hashing import digest
from calcarine.layer import Layer
from calcarine.metric import SimilarityMetric
from calcarine.results.store import Probes
from calcarine.running.ready import ReadyDataset, ReadyMetric, ReadyModel
from calcarine.scoring.evaluate import evaluate


@cache
def library_versions() -> str:
    libraries = ("calcarine", "torch", "torchvision", "timm", "numpy", "Pillow")
    return json.dumps({name: version(name) for name in libraries})


@dataclass(frozen=True)
class Cell:
    model: ReadyModel
    dataset: ReadyDataset
    metric: ReadyMetric
    reader: Reader

    @property
    def layers(self) -> list[str]:
        return self.model.layer_names(self.reader, self.dataset)

    @property
    def key(self) -> str:
        return digest(self.reader.key, self.layers, self.dataset.target.key, self.metric.key)

    @property
    def probes(self) -> Probes:
        return {"model": [self.reader.layers[name].probe for name in self.layers], **self.metric.identity.probes}


class Job(ExitStack):
    """Scores cells that share a reader. The model runs when the first of them is asked for."""

    def __init__(self, cells: Sequence[Cell], compute: Compute) -> None:
        super().__init__()
        self.cells, self.compute = cells, compute
        self._layers: CachedLayers | Exception | None = None

    def layers(self) -> CachedLayers:
        if self._layers is None:
            first = self.cells[0]
            names = list(dict.fromkeys(name for cell in self.cells for name in cell.layers))
            raw = any("features" in cell.metric.metric.needs for cell in self.cells)
            label = f"{first.model.name} on {first.dataset.name}"
            try:
                self._layers = self.enter_context(extracted(first.reader, names, raw, self.compute, label))
            except Exception as error:
                self._layers = error  # so that each further cell does not run the model again
        if isinstance(self._layers, Exception):
            raise self._layers
        return self._layers

    def score(self, cell: Cell) -> xr.Dataset:
        target, names = cell.dataset.target, cell.layers
        target.require(cell.metric.metric.needs)
        if isinstance(cell.metric.metric, SimilarityMetric):
            require_pair_memory(target.recording.n_stimuli, cell.dataset.description["subjects"], self.compute)
        layers = self.layers()
        label = f"{cell.model.name} on {cell.dataset.name}: {cell.metric.name}"
        with self.compute.task(label, len(names)) as advance:

            def load(name: str) -> Layer:
                advance(1)
                return layers[name]

            result = evaluate(cell.metric.metric, names, load, target)
        parts: dict[str, Any] = {"model": cell.model, "dataset": cell.dataset, "metric": cell.metric}
        return result.assign_attrs(
            {axis: part.name for axis, part in parts.items()},
            **{f"{axis}_definition": part.description.get("definition", "") for axis, part in parts.items()},
            simulated=int(cell.dataset.description.get("simulated", False)),
            reduce=cell.model.reduction,
            dataset_digest=cell.dataset.target.key,
            features_digest=cell.reader.key,
            versions=library_versions(),
            device=self.compute.device.type,
        )
