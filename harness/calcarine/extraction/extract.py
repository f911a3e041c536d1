"""One forward pass for all the layers that the cache lacks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from calcarine.compute import Compute, full_precision
from calcarine.disk import writing
from calcarine.extraction import cache
from calcarine.extraction.activations import Activations
from calcarine.extraction.gram import reduce_layer
from calcarine.extraction.plan import cache_folder, plan_extraction
from calcarine.extraction.reader import ArrayReader, Reader
from calcarine.extraction.reductions import principal_components
from calcarine.layer import Layer


class CachedLayers:
    """Reduced layers, read from the cache on demand and kept in memory while they are small."""

    def __init__(self, paths: dict[str, Path], compute: Compute) -> None:
        self.paths, self.compute = paths, compute
        # Metrics add an eigendecomposition of the same size to each layer that is kept.
        self.keep = 8 * sum(path.stat().st_size for path in paths.values()) < compute.spare_solver_bytes()
        self.kept: dict[str, Layer] = {}

    def __getitem__(self, name: str) -> Layer:
        layer = self.kept.get(name) or cache.load_layer(self.paths[name], self.compute.solver)
        if self.keep:
            self.kept[name] = layer
        return layer


@contextmanager
def extracted(
    reader: Reader, names: Sequence[str], with_features: bool, compute: Compute, label: str
) -> Iterator[CachedLayers]:
    folder = cache_folder(reader)
    with ExitStack() as held:
        with writing(folder):
            held.enter_context(cache.lock_of(folder))
            folder.mkdir(exist_ok=True)
            os.utime(folder)  # pruning goes by the last use
        plan = plan_extraction(reader, names, with_features, compute)
        paths = dict(plan.cached)
        for spills in plan.passes:
            paths |= _extract(reader, spills, folder, with_features, compute, label)
        yield CachedLayers(paths, compute)


def _extract(
    reader: Reader, spills: dict[str, bool], folder: Path, with_features: bool, compute: Compute, label: str
) -> dict[str, Path]:
    n, paths, held = reader.n_images, {}, {}
    with ExitStack() as files:
        for name, spill in spills.items():
            ordered = with_features or reader.layers[name].width < n
            device = compute.solver if reader.layers[name].dtype == torch.float64 else compute.device
            activations = Activations(name, reader.layers[name], n, device, folder if spill else None, ordered)
            held[name] = files.enter_context(closing(activations))
        with compute.task(f"{label}: images", n) as advance:
            reader.stream(list(held), lambda name, start, tensors: held[name].add(start, tensors), advance)
        with compute.task(f"{label}: layers", len(held)) as advance, full_precision(compute.device):
            for name, activations in held.items():
                layer = reduce_layer(activations, with_features, compute)
                activations.close()
                if reader.components and reader.components < layer.n_features:
                    scores = principal_components(layer, reader.components)
                    layer = replace(reduce_array(name, scores, compute), rounding=layer.rounding)
                paths[name] = cache.save_layer(folder, layer, reader.layers[name].probe)
                advance(1)
    return paths


def _collect(reader: Reader, names: Sequence[str], compute: Compute) -> dict[str, Activations]:
    held = {name: Activations(name, reader.layers[name], reader.n_images, torch.device("cpu")) for name in names}
    with compute.task("images", reader.n_images) as advance:
        reader.stream(names, lambda name, start, tensors: held[name].add(start, tensors), advance)
    return held


def raw_features(reader: Reader, names: Sequence[str], compute: Compute) -> dict[str, np.ndarray]:
    """The layers' activations as (image, feature), with no cache."""
    return {name: activations.values.numpy() for name, activations in _collect(reader, names, compute).items()}


def reduce_array(name: str, features: np.ndarray, compute: Compute) -> Layer:
    """The layer of a (stimulus, feature) array, with no cache."""
    reader = ArrayReader({name: features}, None, len(features))
    return reduce_layer(_collect(reader, [name], replace(compute, progress=None))[name], True, compute)
