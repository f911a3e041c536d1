"""What cross-validating one metric yields, whatever its kind."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from calcarine.layer import Layer
from calcarine.results.uncertainty import Estimate

LayerSource = Callable[[str], Layer]


@dataclass(frozen=True)
class Ceiling:
    """With no usable ceiling `estimate` is None, and `note` says why if the data promised one."""

    estimate: Estimate | None = None
    low: float = np.nan
    note: str = ""


@dataclass(frozen=True)
class Outcome:
    """`estimate` is that of `raw`. `peers` is the same for the other subjects, scored as if they were a model."""

    raw: float
    layer_raw: Sequence[float]
    fold_layers: Sequence[str]
    arrays: xr.Dataset = field(default_factory=xr.Dataset)
    estimate: Estimate | None = None
    ceiling: Ceiling = field(default_factory=Ceiling)
    peers: Estimate | None = None

    @property
    def best_layer(self) -> str:
        return Counter(self.fold_layers).most_common(1)[0][0]
