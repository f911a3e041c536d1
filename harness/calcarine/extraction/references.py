"""Project a layer on its principal axes over reference images, which the model is shown once for all datasets."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from calcarine.contract.layer import ROUNDING, Layer
from calcarine.disk import features_folder
from calcarine.errors import CalcarineError
from calcarine.extraction.activations import Activations, product_dtype, with_stored_rounding
from calcarine.extraction.cache import cache_folder, find_tensors, load_tensors, save_tensors
from calcarine.extraction.readers import Reader
from calcarine.io import digest
from calcarine.linalg import row_products

MAX_DISK_SHARE = 0.25  # of what is free. Larger activations are not kept, and the model runs again


@dataclass(frozen=True)
class Projection:
    """The layers `names` as scores on at most `components` axes. `reader` is the same model on the reference images."""

    reader: Reader
    components: int
    names: Sequence[str]
    model_key: str

    @property
    def key(self) -> str:
        return digest(self.reader.key, self.components)

    @property
    def activations_folder(self) -> Path:
        """Where the reference images' activations are kept."""
        return cache_folder(self.key) / f"references-{self.model_key}"


class KeptActivations:
    """One layer's activations for the reference images, as `keep` stored them for an earlier dataset."""

    def __init__(self, projection: Projection, name: str, path: Path) -> None:
        self.name, self.shape, self.n_images = name, projection.reader.layers[name], projection.reader.n_images
        self._arrays = np.load(path)

    @classmethod
    def find(cls, projection: Projection, name: str, ordered: bool) -> "KeptActivations | None":
        """Open those of a layer, if they are there with their features in that order."""
        path = find_tensors(projection.activations_folder, digest(name, ordered), projection.reader.probe(name))
        with suppress(FileNotFoundError):  # another model's run has just made room
            return cls(projection, name, path) if path else None
        return None

    def centred_blocks(self, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the blocks that `Activations.centred_blocks` gave, which were in their `product_dtype`."""
        for index in count():
            if f"block{index}" not in self._arrays:
                return
            block, mean = (torch.from_numpy(self._arrays[f"{kind}{index}"]).to(device) for kind in ("block", "mean"))
            yield block, mean

    def close(self) -> None:
        """Close the file."""
        self._arrays.close()


References = Activations | KeptActivations


def make_room(projection: Projection, names: Sequence[str]) -> bool:
    """Tell whether the disk can keep these layers' activations. They take gigabytes, so other models' then go."""
    others = {}
    for path in features_folder().glob("*/references-*/*.npz"):
        if path.parent.name != projection.activations_folder.name:
            with suppress(FileNotFoundError):  # another run has just deleted it
                others[path] = path.stat().st_size
    n_images, shapes = projection.reader.n_images, [projection.reader.layers[name] for name in names]
    size = sum(n_images * shape.width * product_dtype(shape, n_images).itemsize for shape in shapes)
    if size > MAX_DISK_SHARE * (shutil.disk_usage(features_folder()).free + sum(others.values())):
        return False
    for path in others:
        with suppress(OSError):  # Windows deletes no file that is being read
            path.unlink()
    return True


def keep(references: Activations, projection: Projection) -> None:
    """Store the reference images' activations for the next dataset."""

    def arrays() -> Iterator[tuple[str, Tensor]]:
        blocks = references.centred_blocks(product_dtype(references.shape, references.n_images), torch.device("cpu"))
        for index, (block, mean) in enumerate(blocks):
            yield from ((f"block{index}", block), (f"mean{index}", mean))

    name, probe = digest(references.name, references.ordered), projection.reader.probe(references.name)
    with suppress(CalcarineError):  # a quota may refuse them, which costs only time
        save_tensors(projection.activations_folder, name, probe, arrays())


def project(stimuli: Activations, references: References, projection: Projection, device: torch.device) -> Layer:
    """The stimuli's scores on the reference images' principal axes, by kernel PCA with a linear kernel."""
    dtype = product_dtype(references.shape, references.n_images)
    axes = _dual_axes(references, projection, dtype, device)
    if axes.numel():
        scores = _cross_gram(stimuli, references, dtype, device) @ axes
    else:
        scores = axes.new_zeros(stimuli.n_images, 1)
    return replace(Layer.from_array(scores, stimuli.name), rounding=ROUNDING[dtype])


def _dual_axes(references: References, projection: Projection, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(reference image, component): each axis that has variance, largest first, as a weighted sum of the images.

    They are cached apart from the stimuli, since many stimulus sets share them.
    """
    name, shape = references.name, references.shape
    folder, probe = cache_folder(projection.key), projection.reader.probe(name)
    if path := find_tensors(folder, name, probe):
        return load_tensors(path, device)["axes"]
    not_pooled = torch.empty(references.n_images, 0, dtype=torch.float64, device=device)
    blocks = references.centred_blocks(dtype, device)
    layer = Layer.from_blocks(name, [blocks], shape.width, not_pooled, shape.dtype, dtype, keep_features=False)
    values, vectors = layer.spectrum
    varies = values > with_stored_rounding(layer, shape).noise_floor
    axes = (vectors[:, varies] / values[varies].sqrt()).flip(1)[:, : projection.components].contiguous()
    save_tensors(folder, name, probe, [("axes", axes)])
    return axes


def _cross_gram(stimuli: Activations, references: References, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(stimulus, reference image): inner products, with both sets centred on the reference images' mean."""
    cross = torch.zeros(stimuli.n_images, references.n_images, dtype=torch.float64, device=device)
    offset = cross.new_zeros(references.n_images)
    blocks = (images.centred_blocks(dtype, device) for images in (stimuli, references))
    for (block, mean), (reference, reference_mean) in zip(*blocks, strict=True):
        common = torch.promote_types(block.dtype, reference.dtype)
        reference = reference.to(common)
        cross += row_products(block.to(common), reference)
        # The step between the two means is kept apart, or it could swamp the differences between stimuli.
        offset += reference @ (mean.to(common) - reference_mean.to(common))
    return cross.add_(offset)
