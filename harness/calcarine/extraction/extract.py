"""One forward pass for all the layers that the cache lacks, within the memory budget."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from calcarine.compute import Compute, full_precision
from calcarine.disk import writing
from calcarine.errors import CalcarineError
from calcarine.extraction import cache
from calcarine.extraction.activations import Activations
from calcarine.extraction.gram import reduce_layer
from calcarine.extraction.reader import ArrayReader, Reader
from calcarine.hashing import digest
from calcarine.layer import Layer

# Float64 matrices of a layer's size that reducing it, or a metric, may hold at once.
WORKING_COPIES = 6


class CachedLayers:
    """Reduced layers, read from the cache on demand and kept in memory while they are small."""

    def __init__(self, paths: dict[str, Path], compute: Compute) -> None:
        self.paths, self.compute = paths, compute
        # Metrics add an eigendecomposition of the same size to each layer that is kept.
        self.keep = 8 * sum(path.stat().st_size for path in paths.values()) < compute.spare_bytes()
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
    engine = sorted(Path(__file__).parent.glob("*.py"))
    folder = cache.features_folder() / digest(reader.key, engine)
    with ExitStack() as held:
        with writing(folder):
            held.enter_context(cache.lock_of(folder))
            folder.mkdir(exist_ok=True)
            os.utime(folder)  # pruning goes by the last use
        paths = {name: cache.find_layer(folder, name, reader.layers[name].probe, with_features) for name in names}
        found = {name: path for name, path in paths.items() if path}
        for group in _passes(reader, [name for name in names if name not in found], folder, compute):
            found |= _extract(reader, group, folder, with_features, compute, label)
        yield CachedLayers(found, compute)


def _passes(reader: Reader, names: list[str], folder: Path, compute: Compute) -> list[dict[str, bool]]:
    """For each pass, its layers and whether each spills to disk. There is one pass unless the disk is short."""
    n, passes = reader.n_images, list[dict[str, bool]]()
    if not names:
        return passes
    spare = compute.spare_bytes()
    working = max(8 * WORKING_COPIES * n * min(n, reader.layers[name].width) for name in names)
    if working > spare:
        raise CalcarineError(
            f"Scoring {n:,} images on these layers needs {decimal(working)} of memory, but the budget leaves "
            f"{decimal(spare)}. Raise --memory, or choose layers with fewer features than there are images."
        )
    if compute.device.type == "cuda":
        spare = torch.cuda.mem_get_info(compute.device)[0]
    memory, disk = (spare - working) * 0.6, shutil.disk_usage(folder).free * 0.8
    memory_left = disk_left = 0.0
    for name in names:
        size = n * reader.layers[name].width * reader.layers[name].dtype.itemsize
        if size > max(memory, disk):
            raise CalcarineError(
                f"The layer {name!r} makes {decimal(size)} of activations, more than the memory budget or "
                f"the free disk at {folder.parent} can hold. Raise --memory, or move CALCARINE_HOME."
            )
        if size > max(memory_left, disk_left):
            passes.append({})
            memory_left, disk_left = memory, disk
        passes[-1][name] = spills = size > memory_left
        memory_left, disk_left = (memory_left, disk_left - size) if spills else (memory_left - size, disk_left)
    return passes


def _extract(
    reader: Reader, spills: dict[str, bool], folder: Path, with_features: bool, compute: Compute, label: str
) -> dict[str, Path]:
    paths = {}
    with ExitStack() as files:
        held = {
            name: Activations(name, reader.layers[name], reader.n_images, compute.device, folder if spill else None)
            for name, spill in spills.items()
        }
        for activations in held.values():
            files.enter_context(closing(activations))
        with compute.task(f"{label}: images", reader.n_images) as advance:
            reader.stream(list(held), lambda name, start, tensors: held[name].add(start, tensors), advance)
        with compute.task(f"{label}: layers", len(held)) as advance, full_precision(compute.device):
            for name, activations in held.items():
                layer = reduce_layer(activations, with_features, compute)
                activations.close()
                paths[name] = cache.save_layer(folder, layer, reader.layers[name].probe)
                advance(1)
    return paths


def raw_features(reader: Reader, compute: Compute) -> dict[str, np.ndarray]:
    """Every layer's activations as (image, feature), with no cache."""
    cpu = torch.device("cpu")
    held = {name: Activations(name, shape, reader.n_images, cpu) for name, shape in reader.layers.items()}
    with compute.task("images", reader.n_images) as advance:
        reader.stream(list(held), lambda name, start, tensors: held[name].add(start, tensors), advance)
    return {name: activations.values.numpy() for name, activations in held.items()}


def reduce_array(name: str, features: np.ndarray, compute: Compute) -> Layer:
    """The layer of a (stimulus, feature) array, with no cache."""
    reader = ArrayReader({name: features}, None, len(features))
    activations = Activations(name, reader.layers[name], len(features), compute.device)
    reader.stream([name], lambda _, start, tensors: activations.add(start, tensors), lambda _: None)
    return reduce_layer(activations, True, compute)
