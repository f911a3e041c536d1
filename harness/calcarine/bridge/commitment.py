"""Brain-Score's standard model, with Calcarine supplying the activations. Importing this needs the extra."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from brainscore_vision.model_helpers.activations.core import ActivationsExtractorHelper
from brainscore_vision.model_helpers.brain_transformation import (
    STANDARD_REGION_BENCHMARKS,
    LayerSelection,
    ModelCommitment,
)

from calcarine.bridge.library import restrained
from calcarine.compute import Compute
from calcarine.data.images import Stimuli, read_images
from calcarine.errors import UsageError
from calcarine.extraction.extract import raw_features
from calcarine.extraction.hooks import WHOLE_MODEL, named_modules
from calcarine.extraction.network import Network, NetworkReader
from calcarine.extraction.reader import Reader
from calcarine.extraction.reductions import ReducedReader
from calcarine.models.model import Model


class Extractor(ActivationsExtractorHelper):
    """Images arrive as paths, already placed on Brain-Score's screen."""

    def __init__(self, identifier: str, model: Model, compute: Compute) -> None:
        super().__init__(self._features, preprocessing=None, identifier=identifier)
        self._extractor = self  # Brain-Score expects a wrapper that holds its extractor under this name
        self._model, self._compute = model, compute
        self._aliases = {} if "logits" in named_modules(model.module) else {"logits": WHOLE_MODEL}
        self._networks: dict[tuple[str, ...], Network] = {}

    def from_paths(self, *args: Any, **kwargs: Any) -> Any:
        with restrained():
            return super().from_paths(*args, **kwargs)

    def _features(self, paths: Sequence[str], layers: Sequence[str]) -> OrderedDict[str, np.ndarray]:
        names = tuple(self._aliases.get(layer, str(layer)) for layer in layers)
        if names not in self._networks:
            self._networks[names] = Network(replace(self._model, layers=names, region_layers={}), self._compute)
        # Brain-Score fills up a batch with copies of its last image.
        distinct, rows = np.unique([str(path) for path in paths], return_inverse=True)
        reader: Reader = NetworkReader(self._networks[names], Stimuli.survey(read_images(distinct.tolist())))
        if self._model.reduce:
            reader = ReducedReader(reader, self._model.reduce, self._model.reduce_to)
        features = raw_features(reader, names, self._compute)
        return OrderedDict((layer, features[name][rows]) for layer, name in zip(layers, names, strict=True))


class RegionLayers(dict[str, str]):
    """The layer for each region, with the rest left to `selection` where there is one."""

    def __init__(self, model: Model, selection: LayerSelection | None) -> None:
        super().__init__(model.region_layers)
        self.layers, self.selection = list(model.layers or ()), selection

    def __missing__(self, region: str) -> str:
        fixed = {name.casefold(): layer for name, layer in self.items()}
        if region.casefold() in fixed:
            self[region] = fixed[region.casefold()]
        elif len(self.layers) == 1:
            self[region] = self.layers[0]
        elif self.selection and region in STANDARD_REGION_BENCHMARKS:
            with restrained():
                self[region] = str(self.selection(region, STANDARD_REGION_BENCHMARKS[region]))
        else:
            search = ", or set search_layers=True" if region in STANDARD_REGION_BENCHMARKS else ""
            raise UsageError(
                f"The model has no layer for the region {str(region)!r}. "
                f"Name one of {', '.join(self.layers)} in region_layers{search}."
            )
        return self[region]


class Commitment(ModelCommitment):
    def __init__(
        self, identifier: str, model: Model, compute: Compute, behavior_layer: str | None, search_layers: bool
    ) -> None:
        extractor, layers = Extractor(identifier, model, compute), list(model.layers or ())
        selection = LayerSelection(identifier, extractor, layers, model.visual_degrees) if search_layers else None
        self.region_layers = RegionLayers(model, selection)
        super().__init__(identifier, extractor, layers, behavior_layer, self.region_layers, model.visual_degrees)

    def start_recording(self, recording_target: str, time_bins: Any) -> None:
        if self.region_layers.selection is None:
            self.region_layers[recording_target]  # Brain-Score asks here whether a model has the region
        super().start_recording(recording_target, time_bins)
