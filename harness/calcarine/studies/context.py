"""What a study is given: models, datasets and metrics, a way to score them, and resumable work."""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from filelock import FileLock

from calcarine.catalog.registry import Catalog, Registry
from calcarine.contract.compute import Compute, full_precision
from calcarine.contract.layer import Layer, LazyLayers
from calcarine.contract.metric import Metric, ScoringMetric, Split
from calcarine.contract.specs import Spec
from calcarine.disk import writing
from calcarine.errors import CalcarineError, UsageError
from calcarine.extraction.extract import CachedLayers, Request, extracted
from calcarine.io import digest
from calcarine.loading.datasets import datasets_of, load_regions
from calcarine.loading.metrics import LoadedMetric
from calcarine.loading.models import LoadedModel
from calcarine.running.dispatch import WorkerPool, Workers, choose_workers
from calcarine.running.job import Outcome, library_versions, logger
from calcarine.running.orders import FINISHED, LocalPlugins, Task
from calcarine.running.selection import Selection
from calcarine.scoring.base import Evaluator, LoadedDataset
from calcarine.scoring.evaluate import evaluate
from calcarine.studies.base import AnalysisContext

JobFunction = Callable[..., None]


class StudyContext(AnalysisContext):
    """What a study's loader is given. It also has `output`, `registry`, `notes` and `skipping`, as a fit does.

    Attributes:
        selection: The chosen entries, under "models", "datasets" and "metrics". If the user chose none, it is empty
            until one of those is looked up, and then holds the default suite's.
        compute: The device, the memory budget, and `task` for progress bars.
    """

    def __init__(
        self,
        selection: Selection,
        compute: Compute,
        output: Path,
        spec: Spec,
        registry: Registry | None = None,
        results: Path = Path("results"),
        workers: Workers | None = None,
    ) -> None:
        super().__init__(output, registry)
        self.selection, self.compute = selection, compute
        self._spec, self._results, self._workers = spec, results.absolute(), workers
        self._has_jobs = False

    @cached_property
    def datasets(self) -> list[LoadedDataset]:
        """The chosen datasets, one for each region. Any that is unavailable is left out, with a note."""
        datasets = []
        for entry in self.selection["datasets"]:
            with self.skipping(entry.name):
                datasets += load_regions(entry, self.compute)
        return datasets

    @cached_property
    def metrics(self) -> list[LoadedMetric]:
        """The chosen metrics."""
        return [LoadedMetric.load(entry, datasets_of(self.registry)) for entry in self.selection["metrics"]]

    def models(self) -> Iterator[LoadedModel]:
        """Yield the chosen models that are available. Each is loaded in its turn, to save memory."""
        for entry in self.selection["models"]:
            with self.skipping(entry.name):
                yield self._noted(LoadedModel.load(entry, self.compute))

    def load_model(self, name: str) -> LoadedModel:
        """Load any model of the registry by `name`, whether or not it was chosen."""
        return self._noted(LoadedModel.load(self.registry.choose("models", name), self.compute))

    def _noted(self, model: LoadedModel) -> LoadedModel:
        """A study's figures show bare names, so its summary says which models are not exact."""
        if model.approximations:
            self.notes.append(f"The layers of {model.name} are approximated ({model.approximations}).")
        return model

    def load_dataset(self, name: str) -> LoadedDataset:
        """Load any dataset of the registry by `name`. For a recording with several regions, write NAME-REGION."""
        regions = load_regions(self.registry.choose("datasets", name), self.compute)
        if len(regions) > 1:
            raise UsageError(f"{name} has several regions. Choose from {', '.join(region.name for region in regions)}.")
        return regions[0]

    def load_metric(self, name: str) -> LoadedMetric:
        """Load any metric of the registry by `name`."""
        return LoadedMetric.of(name, self.registry)

    def layers(
        self, model: LoadedModel, dataset: LoadedDataset, metric: LoadedMetric | None = None
    ) -> Mapping[str, Layer]:
        """Return the layers of `model` by name, with a row for each stimulus of `dataset`, from the feature cache.

        Each is loaded when it is looked up, so take them one at a time to stay within the memory budget.
        With a `metric`, they are as it needs them: with features, on reference images, or as choices. The plain layers
        are cached by the same pass, so a study that wants both should ask with the metric first.
        """
        if metric and (classifier := model.classifier(dataset, metric.metric)):
            outputs = Request(classifier.reader, [classifier.layer], with_features=True)
            with extracted(outputs, self.compute, f"{model.name} on {dataset.name}") as stored:
                return classifier.choose(stored.get(classifier.layer))
        reader = model.reader(dataset)
        names = model.layer_names(reader, dataset)
        projection = model.projection(reader, dataset, metric.references) if metric and metric.references else None
        with_features = metric is not None and "features" in metric.metric.needs
        request = Request(reader, names, with_features, [projection] if projection else [])

        # No lock is held between reads, since a study may keep the layers for hours and ask for them again meanwhile.
        def extract() -> CachedLayers:
            with extracted(request, self.compute, f"{model.name} on {dataset.name}") as cached:
                return cached

        cached = extract()

        def load(name: str) -> Layer:
            nonlocal cached
            try:
                layer = cached.get(name, projection)
            except CalcarineError:  # the cache was pruned meanwhile
                cached = extract()
                layer = cached.get(name, projection)
            return dataset.per_stimulus(layer)

        return LazyLayers(names, load)

    def score(
        self,
        model: LoadedModel | Mapping[str, Layer],
        dataset: LoadedDataset,
        metric: LoadedMetric | Metric | str,
        *,
        splits: Sequence[Split] | None = None,
        intervals: bool = True,
    ) -> xr.Dataset:
        """Score a model as the leaderboard does, and return the variables of `calcarine.score`. Nothing is stored.

        Args:
            model: A model, or its layers by name with a row for each stimulus, as `layers` returns them.
            dataset: One of `datasets`, or one made from it with `with_responses`.
            metric: One of `metrics`, a metric's name, or an instance of one.
            splits: For an encoding metric, splits in place of its own.
            intervals: False for `raw`, `best_layer`, `layer_raw` and `fold_layer` alone, which is much quicker.
        """
        if not isinstance(metric, LoadedMetric):
            metric = LoadedMetric.of(metric, self.registry)
        layers = self.layers(model, dataset, metric) if isinstance(model, LoadedModel) else model
        return evaluate(metric.metric, layers, dataset, splits, intervals)

    def raw_scores(
        self, layers: Sequence[Layer], datasets: Sequence[LoadedDataset], metric: ScoringMetric
    ) -> np.ndarray:
        """Return (dataset, layer): the `raw` that `score` gives each layer alone, with less work.

        The `datasets` must have data for the same stimuli, as simulations of one recording do, and no time axis. What
        a layer's scores on them have in common is then worked out once, as it is for time bins.
        """
        first = datasets[0].design
        for dataset in datasets:
            same = all(np.array_equal(value, vars(first)[name]) for name, value in vars(dataset.design).items())
            if not same or dataset.recording.times is not None or _own_folds(dataset) != _own_folds(datasets[0]):
                raise UsageError("raw_scores takes datasets with the same stimuli and folds, and no time axis.")
        evaluators = [Evaluator.for_kind(metric)(metric, dataset) for dataset in datasets]
        with full_precision(datasets[0].device):
            scored = (evaluators[0].evaluate_times(evaluators, {layer.name: layer}, False) for layer in layers)
            return np.array([[evaluation.raw for evaluation in evaluations] for evaluations in scored]).T

    def folder(self, *key: Any) -> Path:
        """Return a folder that lasts between runs: the same one while `key` and the study's code are the same."""
        folder = self._results / self._work_folder(_code_digest(self._spec.loader), _plain(key))
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def map(self, function: JobFunction, jobs: Mapping[str, Mapping[str, Any]]) -> dict[str, Path]:
        """Call `function(folder, compute, **arguments)` for each item of `jobs`, `{name: arguments}`.

        The calls run here or on workers, and the result is `{name: folder}`. A finished job is not run again, and an
        interrupted one finds its folder as it left it.
        """
        name = getattr(function, "__qualname__", "<unnamed>")
        if "<" in name:
            raise UsageError("A job's function must be defined at the top of a module, so that a worker can find it.")
        self._has_jobs = True
        module = None if function.__module__ == self._spec.loader.__module__ else function.__module__
        code, tasks = _code_digest(function), []
        for label, arguments in jobs.items():
            arguments = _plain(arguments)
            folder = self._work_folder(code, [name, arguments])
            tasks.append(_StudyTask(label, [(label,)], folder, self._spec.name, module, name, code, arguments))
        unfinished = {task.folder: task for task in tasks if not task.stored(self._results)}
        self._run(function, list(unfinished.values()))
        return {task.label: self._results / task.folder for task in tasks}

    def _work_folder(self, code: str, key: Any) -> Path:
        local_code = sorted(map(digest, LocalPlugins.of(self.registry).with_contents().contents.values()))
        return Path("work", self._spec.name, digest(self._spec.version, library_versions(), code, local_code, key))

    def _run(self, function: JobFunction, tasks: Sequence["_StudyTask"]) -> None:
        """On workers, one job's failure does not stop the others, whose work is kept."""
        failures = []

        def record(names: tuple[str], outcome: Outcome) -> None:
            if outcome.status != "ok":
                failures.append(f"{names[0]}: {outcome.reason}")
            advance(1)

        with self.compute.task(f"{self._spec.name}: jobs", len(tasks)) as advance:
            if self._workers:
                with WorkerPool(self._workers, self._results, self.compute.progress, record) as pool:
                    for task in tasks:
                        pool.submit(task)
            else:
                for task in tasks:
                    task.call(function, self._results, self.compute)
                    advance(1)
        if failures:
            raise CalcarineError(
                f"{len(failures)} of {len(tasks)} jobs failed; the same command resumes. The first was {failures[0]}"
            )


@contextmanager
def open_context(
    spec: Spec, selection: Selection, results: Path, output: Path, registry: Registry, **settings: Any
) -> Iterator[StudyContext]:
    """Yield the context of a study, with progress bars. The `settings` are those of `choose_workers`."""
    compute, workers = choose_workers(registry, **settings)
    with compute.showing_progress() as compute:
        context = StudyContext(selection, compute, output, spec, registry, results, workers)
        yield context
    if workers and not context._has_jobs:
        logger.warning("The study %s has no jobs for workers, so all of it ran here.", spec.name)


@dataclass(frozen=True)
class _StudyTask(Task):
    """One call of a study's function."""

    study: str
    module: str | None  # None for the study's own, since a local plugin's module has another name on the worker
    function: str
    code: str
    arguments: Mapping[str, Any]

    def run(self, catalog: Catalog, results: Path, compute: Compute) -> list[Outcome]:
        module = self.module or catalog.specs["studies"][self.study].loader.__module__
        function = pkgutil.resolve_name(f"{module}:{self.function}")
        if _code_digest(function) != self.code:
            raise CalcarineError("The worker's copy of the study's code differs from the one that started it.")
        self.call(function, results, compute)
        return [Outcome("ok")]

    def stored(self, results: Path) -> dict[tuple[str, ...], Outcome]:
        return {self.names[0]: Outcome("ok")} if (results / self.folder / FINISHED).exists() else {}

    def call(self, function: JobFunction, results: Path, compute: Compute) -> None:
        """Call the function in the task's folder, and mark that as finished."""
        folder = results / self.folder
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        # A killed run's Slurm job may still be at work when the run is started again.
        with FileLock(folder.with_suffix(".lock")):
            if not self.stored(results):
                function(folder, compute, **self.arguments)
                with writing(folder):
                    (folder / FINISHED).touch()


def _own_folds(dataset: LoadedDataset) -> dict[str, list[str]]:
    return {subject: folds.tolist() for subject, folds in (dataset.recording.subject_folds or {}).items()}


def _code_digest(function: Callable[..., Any]) -> str:
    """A digest of the package folder that a function is defined in, or of its file if it is in no package."""
    module = sys.modules[function.__module__]
    file = Path(module.__file__ or "")
    return digest(sorted(file.parent.rglob("*.py")) if module.__package__ else file)


def _plain(value: Any) -> Any:
    """Admit only values that a digest sees all of. Any other object could change while its key stayed the same."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, Path) and value.is_file():
        return value.absolute()
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU"
    if is_array or isinstance(value, str | bytes | int | float | None):
        return value
    raise UsageError(
        f"{value!r:.80} cannot identify resumable work. "
        "Give numbers, text, NumPy arrays and paths of existing files, in lists and dicts."
    )
