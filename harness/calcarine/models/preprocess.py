"""From an RGB image to a model's input."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from calcarine.errors import UsageError, suggest
from calcarine.models.model import Model, Preprocess


@dataclass(frozen=True)
class Squash:
    """Resize to a square with no crop, scale to 0..1, and normalise each channel."""

    size: int
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        resized = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        # Rows are flattened, because numpy is slow to broadcast over an axis of three.
        values = np.asarray(resized, dtype=np.float32).reshape(self.size, -1)
        values /= 255
        values -= np.tile(np.array(self.mean, np.float32), self.size)
        values /= np.tile(np.array(self.std, np.float32), self.size)
        return torch.from_numpy(values.reshape(self.size, self.size, 3)).permute(2, 0, 1)


NAMED = {"brainscore": Squash(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}


def named_preprocess(name: str) -> Preprocess:
    if name not in NAMED:
        raise UsageError(f"There is no preprocess {name!r}. {suggest(name, NAMED)}")
    return NAMED[name]


def preprocess_of(model: Model) -> Preprocess:
    """The model's stated preprocessing, or that which a timm module carries with it."""
    if isinstance(model.preprocess, str):
        return named_preprocess(model.preprocess)
    if model.preprocess is not None:
        return model.preprocess
    if getattr(model.module, "pretrained_cfg", None):
        from timm.data import create_transform, resolve_model_data_config

        return create_transform(**resolve_model_data_config(model.module))
    raise UsageError(
        "This module does not say how its images are prepared. Set preprocess to 'brainscore', "
        "or to a function from an RGB PIL image to a tensor."
    )
