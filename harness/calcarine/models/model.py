"""The two things that a model plugin may return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from PIL import Image

from calcarine.data.recording import Recording

if TYPE_CHECKING:
    import torch

Preprocess = Callable[[Image.Image], Any]


@dataclass(frozen=True, kw_only=True)
class ModelTraits:
    """What is known about a model, beside how it computes.

    layers: the layers on offer; by default, block outputs across the depth.
    region_layers: a fixed layer for each brain region, in place of a choice among `layers`.
    reduce: "avgpool", or "pca" or "random" with `reduce_to` dimensions, in place of whole layers.
    training, objective: free text for the leaderboard, such as "ImageNet-1k" and "supervised".
    """

    layers: Sequence[str] | None = None
    region_layers: Mapping[str, str] = field(default_factory=dict)
    reduce: str | None = None
    reduce_to: int = 1000
    training: str = ""
    objective: str = ""


@dataclass(frozen=True)
class Model(ModelTraits):
    """A torch module, and how images reach it.

    preprocess: "brainscore", or a function from an RGB PIL image to a tensor.
    visual_degrees: the width of the model's field of view.
    """

    module: "torch.nn.Module"
    _: KW_ONLY
    preprocess: Preprocess | str | None = None
    visual_degrees: float = 8.0


@dataclass(frozen=True)
class Precomputed(ModelTraits):
    """Features made elsewhere.

    `lookup(dataset_name, recording)` returns `{layer: array}`, each with one row per image of the recording,
    in its order. It raises `UnavailableError` for a dataset that it has no features for. `keys` holds a digest
    of the features for each dataset; when one changes, the model's earlier results leave the leaderboard.
    """

    lookup: Callable[[str, Recording], Mapping[str, Any]]
    keys: Mapping[str, str] = field(default_factory=dict)
