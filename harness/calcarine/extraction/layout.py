"""Which axis of a layer's output holds the images, and which the channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Part:
    """One tensor of a layer's output. `shape` and `channel_axis` are for a single image."""

    index: int
    batch_axis: int
    shape: tuple[int, ...]
    channel_axis: int

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def images_first(self, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[self.index].movedim(self.batch_axis, 0).reshape(-1, *self.shape)

    def pool(self, values: Tensor) -> Tensor:
        """(image, channel): the mean over positions or tokens."""
        axes = [axis + 1 for axis in range(len(self.shape)) if axis != self.channel_axis]
        return values.mean(axes) if axes else values


def find_parts(of_three: Sequence[Tensor], of_two: Sequence[Tensor], aspect: float) -> list[Part]:
    """Compare a layer's outputs for three images and for two: the batch axis is the one that shrinks."""
    parts = []
    for index, (three, two) in enumerate(zip(of_three, of_two, strict=False)):
        changed = [axis for axis, (a, b) in enumerate(zip(three.shape, two.shape, strict=False)) if a != b]
        if len(changed) != 1 or three.shape[changed[0]] * 2 != two.shape[changed[0]] * 3:
            continue
        axis = changed[0]
        rest = tuple(size for other, size in enumerate(three.shape) if other != axis)
        windows = three.shape[axis] // 3  # windowed attention folds an image's windows into the batch
        shape = (windows, *rest) if windows > 1 or not rest else rest
        parts.append(Part(index, axis, shape, len(shape) - 1 if windows > 1 else channel_axis(shape, aspect)))
    return parts


def channel_axis(shape: tuple[int, ...], aspect: float = 1.0) -> int:
    """Last for tokens. First for a map, unless its first two axes fit the input's height / width better."""
    if len(shape) == 2:
        return 1
    if len(shape) != 3:
        return 0
    first, last = (abs(math.log(shape[axis] / shape[axis + 1] / aspect)) for axis in (1, 0))
    return 2 if last < min(first, 0.1) else 0
