"""Build a model from its plugin, and apply the options that every model takes."""

import copy
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import Field, PositiveInt

from calcarine.errors import ModelError, UsageError, suggest
from calcarine.models.checkpoints import load_checkpoint
from calcarine.models.model import Model, Precomputed, Preprocess
from calcarine.models.preprocess import named_preprocess
from calcarine.options import bind_options, call_loader
from calcarine.registry import Choice

Reduction = Literal["avgpool", "pca", "random"]


@dataclass(frozen=True)
class ModelOptions:
    layers: Annotated[list[str], Field(min_length=1)] | str | None = None
    region_layers: dict[str, str] | None = None
    preprocess: str | Preprocess | None = None
    visual_degrees: Annotated[float, Field(gt=0, le=360)] | None = None
    reduce: Reduction | None = None
    reduce_to: PositiveInt | None = None
    training: str | None = None
    objective: str | None = None
    weights: Annotated[Literal["pretrained", "untrained"] | Path, Field(union_mode="left_to_right")] = "pretrained"
    weights_key: str | None = None
    seed: int = 0


def check_model_options(choice: Choice) -> tuple[dict[str, Any], ModelOptions]:
    """The options for the plugin's loader and for the harness. Nothing is loaded."""
    own, common = bind_options(choice, ModelOptions)
    options = ModelOptions(**common)
    if isinstance(options.preprocess, str):
        named_preprocess(options.preprocess)
    if options.weights_key and not isinstance(options.weights, Path):
        raise UsageError(f"{choice.where}: weights_key needs a checkpoint's path under `weights`.")
    if "pretrained" in own and "pretrained" in choice.options:
        raise UsageError(f"{choice.where}: use `weights: untrained` or `weights: FILE`, not `pretrained`.")
    if "pretrained" in own:
        own["pretrained"] = options.weights == "pretrained"
    elif options.weights == "untrained":
        raise UsageError(f"{choice.where}: untrained weights need a loader with a `pretrained` parameter.")
    return own, options


def load_model(choice: Choice) -> Model | Precomputed:
    own, options = check_model_options(choice)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(options.seed)
        model = as_model(call_loader(choice, own), choice.name)

    if options.weights == "untrained":
        model = replace(model, training="none", objective="untrained")
    elif isinstance(options.weights, Path):
        if not isinstance(model, Model):
            raise UsageError(f"{choice.where}: precomputed features take no weights.")
        model = replace(model, module=copy.deepcopy(model.module))  # a plugin may hand every entry the same module
        load_checkpoint(model.module, options.weights, options.weights_key)
        model = replace(model, training="", objective="")
    return with_options(model, options)


def as_model(loaded: Any, name: str) -> Model | Precomputed:
    if isinstance(loaded, torch.nn.Module):
        loaded = Model(loaded)
    if not isinstance(loaded, Model | Precomputed):
        raise ModelError(f"{name} is of type {type(loaded).__name__}, not a torch module or calcarine.Model.")
    if isinstance(loaded, Model) and isinstance(loaded.module, torch.jit.ScriptModule):
        raise ModelError(f"{name} is TorchScript, whose layers cannot be recorded. Pass the eager module.")
    return loaded


def with_options(model: Model | Precomputed, options: ModelOptions) -> Model | Precomputed:
    traits = {trait.name for trait in fields(Model)}
    given = {key: value for key, value in vars(options).items() if key in traits and value is not None}
    if unusable := sorted(set(given) - {trait.name for trait in fields(model)}):
        raise UsageError(f"Precomputed features take no {unusable[0]}.")
    model = replace(model, **given)
    if model.reduce not in (None, *get_args(Reduction)):
        raise UsageError(f"There is no reduction {model.reduce!r}. {suggest(str(model.reduce), get_args(Reduction))}")
    if options.reduce_to and model.reduce not in ("pca", "random"):
        raise UsageError("reduce_to goes with `reduce: pca` or `reduce: random`.")
    if model.layers is None:
        return model
    layers = [model.layers] if isinstance(model.layers, str) else [str(name) for name in model.layers]
    if not layers:
        raise UsageError("layers is empty. Leave it out for the default layers.")
    return replace(model, layers=list(dict.fromkeys(layers)))
