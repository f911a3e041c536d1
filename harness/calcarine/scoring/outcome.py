"""What cross-validating one metric yields, whatever its kind."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from calcarine.layer import Layer

LayerSource = Callable[[str], Layer]


@dataclass(frozen=True)
class Ceiling:
    """NaN where there is none, with the reason in `note` if the data promised one."""

    high: float = np.nan
    low: float = np.nan
    note: str = ""


@dataclass(frozen=True)
class Outcome:
    raw: float
    layer_raw: Sequence[float]
    fold_layers: Sequence[str]
    ceiling: Ceiling = field(default_factory=Ceiling)
    arrays: xr.Dataset = field(default_factory=xr.Dataset)

    @property
    def best_layer(self) -> str:
        return Counter(self.fold_layers).most_common(1)[0][0]
