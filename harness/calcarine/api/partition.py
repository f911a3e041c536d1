"""What one model explains that another does not."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from rich.filesize import decimal

from calcarine.api.objects import with_preprocess
from calcarine.api.score import AnyRegistry, cells_on, regions_of
from calcarine.catalog.registry import Registry
from calcarine.contract.compute import Compute, Device, full_precision, suggesting_cpu
from calcarine.contract.layer import Layer, LazyLayers
from calcarine.contract.metric import EncodingMetric
from calcarine.contract.model import Preprocess
from calcarine.contract.recording import Recording
from calcarine.errors import CalcarineError, UsageError
from calcarine.loading.datasets import datasets_of
from calcarine.loading.metrics import LoadedMetric
from calcarine.results.score_sets import unused_name
from calcarine.results.views import marked_name
from calcarine.running.job import Cell, Job, library_versions
from calcarine.scoring.partition import WEIGHTS, Partition, partition_bytes


def partition(
    model_a: Any,
    model_b: Any,
    data: Recording | str,
    *,
    layers_a: Sequence[str] | str | None = None,
    layers_b: Sequence[str] | str | None = None,
    weights: Sequence[float] | None = None,
    penalties: Sequence[float] | None = None,
    preprocess: Preprocess | str | None = None,
    registry: AnyRegistry = None,
    device: Device = "auto",
    memory: str | int | None = None,
) -> xr.Dataset:
    """Divide the variance that two models explain into what each adds to the other, and what they share.

    Each model is fitted alone by ridge regression, and both together by banded ridge (docs/explaining.md).

    Args:
        model_a, model_b: Any two models that `score` takes.
        data: A dataset's name or a `Recording`, with responses of units.
        layers_a, layers_b: The layers that each fold chooses among, in place of the model's own.
        weights: The weights w to choose among, for the Gram matrix w K_a + (1 - w) K_b. Each K has a trace of n.
        penalties: The penalties that each unit chooses among; by default those of the metric `ridge`.
        preprocess: For a torch module that does not say how its images are prepared.
        registry, device, memory: As in `score`.

    Returns:
        Held-out R², as a mean over units and then subjects, with no ceiling applied: `unique_a`, `unique_b` and
        `shared`, which add up to `joint`, and `alone_a` and `alone_b`. Each NAME has `NAME_ci_low`, `NAME_ci_high`,
        `subject_NAME` and `unit_NAME`. The folds' choices are `fold_layer_a`, `fold_layer_b` and `fold_weight`.
        With several regions, there is a further dimension `region`.
    """
    grid = list(WEIGHTS) if weights is None else np.ravel(weights).tolist()
    if not (grid and all(isinstance(weight, int | float) and 0 <= weight <= 1 for weight in grid)):
        raise UsageError(f"weights is {weights!r}, but should list numbers from 0 to 1.")
    registry = Registry.of(registry)
    entry = registry.choose("metrics", "ridge")
    options = {} if penalties is None else {"penalties": np.ravel(penalties).tolist()}
    ridge = LoadedMetric.load(replace(entry, options=entry.options | options), datasets_of(registry))
    if not (isinstance(ridge.metric, EncodingMetric) and ridge.metric.rates_layers):
        raise UsageError(f"{entry.where}: a partition needs the metric `ridge` to be a ridge regression.")
    models = [with_preprocess(model, preprocess) for model in (model_a, model_b)]

    with Compute.choose(device, memory).showing_progress() as compute:
        datasets = regions_of(data, registry, compute)
        both = [
            [
                replace(cell, wants_whole_layers=True)
                for cell in cells_on(datasets, model, ridge, layers, None, registry, compute)
            ]
            for model, layers in zip(models, (layers_a, layers_b), strict=True)
        ]
        for dataset in datasets:
            if (needed := partition_bytes(dataset)) > compute.spare_solver_bytes():
                raise CalcarineError(
                    f"A partition of {dataset.description['units']:,} units needs {decimal(needed)} of memory, but "
                    f"{compute.budget} leaves {decimal(compute.spare_solver_bytes())}. {compute.more_memory}."
                )
        partitions = [Partition(ridge.metric, dataset, grid) for dataset in datasets]
        for cells in both:
            with Job(cells, compute) as job:
                for cell, region in zip(cells, partitions, strict=True):
                    _choose_layers(region, cell, job)
        task = compute.task("both models", sum(region.n_steps for region in partitions))
        with task as advance, suggesting_cpu(compute.solver), full_precision(compute.solver):
            results = [region.result(advance) for region in partitions]

    first, second = (marked_name(cells[0].model.name, cells[0].model.description) for cells in both)
    result = results[0] if len(results) == 1 else _join(results, [part.description["region"] for part in datasets])
    return result.assign_attrs(
        analysis="partition",
        model_a=first,
        model_b=unused_name(second, [first]),
        dataset=data if isinstance(data, str) else "recording",
        simulated=int(datasets[0].description.get("simulated", False)),
        versions=library_versions(),
    )


def _choose_layers(region: Partition, cell: Cell, job: Job) -> None:
    layers, solver = job.layers(cell), job.compute.solver
    with job.compute.task(f"{cell.model.name} on {cell.dataset.name}: layers", len(cell.layers)) as advance:

        def load(name: str) -> Layer:
            advance(1)
            return cell.dataset.per_stimulus(layers.get(name))

        with suggesting_cpu(solver), full_precision(solver):
            region.add(LazyLayers(cell.layers, load))


def _join(results: list[xr.Dataset], regions: list[str]) -> xr.Dataset:
    """The parts along `region`. Each unit and each subject's fold belongs to one region, and so stays on one axis."""
    parts = [xr.concat([result.drop_dims(["unit", "fold"]) for result in results], "region", join="outer")]
    for dim in ("unit", "fold"):
        labelled = [
            result[[name for name in result.data_vars if dim in result[name].dims]].assign_coords(
                {f"{dim}_region": (dim, [region] * result.sizes[dim])}
            )
            for region, result in zip(regions, results, strict=True)
        ]
        parts.append(xr.concat(labelled, dim))
    return xr.merge(parts).assign_coords(region=regions)
