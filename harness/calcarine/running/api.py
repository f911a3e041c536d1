"""`calcarine.run`."""

from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from calcarine.compute import Compute
from calcarine.progress import progress_bars
from calcarine.registry import Registry
from calcarine.results.store import Store
from calcarine.running.run import Run


def run(
    suite: str | None = None,
    *,
    models: Sequence[str] | str = (),
    datasets: Sequence[str] | str = (),
    metrics: Sequence[str] | str = (),
    out: str | Path = "results",
    registry: str | Path | None = None,
    device: str = "auto",
    memory: str | int | None = None,
) -> xr.Dataset:
    """Score a suite into a results folder, and return that folder's leaderboard.

    `models`, `datasets` and `metrics` replace the suite's. A cell with no score has a `status` and `reason`.
    """
    given = {"models": models, "datasets": datasets, "metrics": metrics}
    names = {axis: [value] if isinstance(value, str) else list(value) for axis, value in given.items()}
    selection = Registry(registry).select(suite, **names)
    with progress_bars() as progress:
        return Run(selection, Store(out), Compute.choose(device, memory, progress)).execute()
