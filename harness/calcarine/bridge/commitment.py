"""Brain-Score's standard model, with Calcarine supplying the activations. Importing this needs the extra."""

from typing import Any

from brainscore_vision.model_helpers.brain_transformation import (
    STANDARD_REGION_BENCHMARKS,
    LayerSelection,
    ModelCommitment,
)

from calcarine.bridge.extractor import Extractor
from calcarine.bridge.library import restrained
from calcarine.compute import Compute
from calcarine.errors import UsageError
from calcarine.models.model import Model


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
