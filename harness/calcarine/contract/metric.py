"""The metric contract. A metric says how to predict and how to compare; the harness does the statistics.

Each kind of metric below has an `Evaluator` in `scoring/`, which makes the folds, picks the layer and works out the
ceiling and the interval.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from calcarine.contract.layer import Layer
from calcarine.contract.recording import Recording
from calcarine.errors import NotApplicableError
from calcarine.io import natural_key
from calcarine.linalg import row_products
from calcarine.stats import balanced_halves, nan_median, partition, weighted_correlation

T = TypeVar("T")
N_FOLDS = 10
MIN_FOLDS = 3
MIN_TEST_STIMULI = 4
MIN_TO_CORRELATE = 3
# What a metric may list in its `needs`, and how a message words each.
NEEDS = {
    "responses": "responses of units",
    "repeats": "repeated presentations",
    "rdms": "RDMs, or responses of three or more units",
    "labels": "a category for each stimulus",
    "folds": "folds of the dataset's own",
    "features": "raw features",
    "choices": "the classes that subjects chose",
    "conflicts": "images whose texture conflicts with their shape",
    "triplets": "odd ones out of triplets",
}


@dataclass(frozen=True)
class Split:
    """One division of the stimuli: `train` and `test` are arrays of their row numbers."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Design:
    """All that a dataset's splits may depend on. It holds no responses.

    Attributes:
        rows: The row numbers of the stimuli that have data.
        order: All row numbers, in the natural order of the stimulus ids.
        groups: (stimulus,), the number of each one's group, which no split may divide. The numbers rise along `order`,
            so that splits do not depend on how the rows were listed.
        categories: (stimulus,), their categories, if the dataset has any.
        own_split: (stimulus,), "train" and "test" or the names of folds, if the dataset has a split of its own.
        copies: (stimulus,), a number shared by exact and near copies of an image.
    """

    rows: np.ndarray
    order: np.ndarray
    groups: np.ndarray
    categories: np.ndarray | None
    own_split: np.ndarray | None
    copies: np.ndarray


def default_splits(design: Design, min_test: int = MIN_TEST_STIMULI) -> list[Split]:
    """The dataset's own split, or ten disjoint folds. There are fewer where a fold would test under `min_test`."""
    rows = design.rows
    if design.own_split is not None:
        labels = design.own_split[rows]
        tests = [rows[labels == name] for name in sorted(set(labels.tolist()) - {"train"}, key=natural_key)]
        fewest = min(map(len, tests), default=0)
        if fewest < min(min_test, MIN_TO_CORRELATE):
            raise NotApplicableError(f"The dataset's own split tests {fewest} stimuli in a fold, too few to correlate.")
        return [Split(np.setdiff1d(rows, test), test) for test in tests]
    for n_folds in range(N_FOLDS, MIN_FOLDS - 1, -1):
        tests = partition(rows, design.groups, n_folds, seed=0)
        if len(tests) >= MIN_FOLDS and min(map(len, tests)) >= min_test:
            return [Split(np.setdiff1d(rows, test), test) for test in tests]
    raise NotApplicableError(
        f"Cross-validation needs {MIN_FOLDS} folds of whole groups, with {min_test} or more stimuli each. "
        f"There are {len(rows)} stimuli with data in {len(np.unique(design.groups[rows]))} groups; "
        "copies of an image count as one group."
    )


class Fold:
    """A split as an encoding metric sees it, with the responses to the training stimuli only.

    Args:
        split: The stimuli to train and to test on.
        groups: (stimulus,), the number of each one's group.
        responses: (stimulus, unit), NaN where missing.
        shared: Where units come in blocks, what `remember` holds for this split and layer.

    Attributes:
        train, test: Tensors of row numbers, which index a layer's stimuli.
        groups: (training stimulus,), the number of each one's group.
        n_units: The number of units to predict.
    """

    def __init__(
        self, split: Split, groups: np.ndarray, responses: Tensor, shared: dict[str, Any] | None = None
    ) -> None:
        # `index_select` takes no row numbers that count from the end.
        self.train = torch.as_tensor(np.arange(len(responses))[split.train], device=responses.device)
        self.test = torch.as_tensor(split.test, device=responses.device)
        self.groups = groups[split.train]
        self.n_units = responses.shape[1]
        self._responses, self._shared = responses, shared

    def remember(self, name: str, compute: Callable[[], T]) -> T:
        """Call `compute` once for all blocks of units and all times. It is for work that no response affects."""
        if self._shared is None:
            return compute()
        if name not in self._shared:
            self._shared[name] = compute()
        return self._shared[name]

    @cached_property
    def mean(self) -> Tensor:
        """(unit,): the mean training response."""
        mean = self.mask(self._responses) @ self._responses / len(self.train)
        return mean if mean.isfinite().all() else self._responses[self.train].nanmean(0).nan_to_num_()

    @property
    def responses(self) -> Tensor:
        """(training stimulus, unit). A missing response is the unit's mean over the training stimuli."""
        return self.centred().add_(self.mean)

    def centred(self) -> Tensor:
        """(training stimulus, unit): `responses` less `mean`."""
        return self._responses.index_select(0, self.train).sub_(self.mean).nan_to_num_()

    def padded(self) -> Tensor:
        """(stimulus, unit): `centred`, with zeros in the rows of all other stimuli."""
        return (self._responses - self.mean).nan_to_num_().mul_(self.mask(self._responses)[:, None])

    def mask(self, like: Tensor) -> Tensor:
        """(stimulus,): 1 for training stimuli and 0 for the rest, with the type and device of `like`."""
        return like.new_zeros(len(self._responses)).index_fill_(0, self.train, 1)

    @staticmethod
    def cross_products(folds: Sequence["Fold"], matrix: Tensor) -> Tensor:
        """(fold, column, unit): `matrix.T @ fold.padded()` for folds of the same responses.

        Where most stimuli train, a fold's product is the whole one less the other stimuli's part. Where the folds
        leave each stimulus out once, those parts add up to the whole.
        """
        masks, level = torch.stack([fold.mask(matrix) for fold in folds]), folds[0]._responses.mean(0)
        products = matrix.new_empty(len(folds), matrix.shape[1], folds[0].n_units)
        if len(folds) < 3 or masks.mean() < 0.75 or level.isnan().any():
            for product, fold in zip(products, folds, strict=True):
                product.copy_((fold.padded().T @ matrix).T)
            return products
        responses = folds[0]._responses - level
        for product, mask in zip(products, masks, strict=True):
            torch.mm(matrix[mask == 0].T, responses[mask == 0], out=product)
        whole = products.sum(0) if (masks.sum(0) == len(folds) - 1).all() else matrix.T @ responses
        shifts = torch.stack([fold.mean - level for fold in folds])
        torch.sub(whole, products, out=products).addcmul_((masks @ matrix)[..., None], shifts[:, None], value=-1)
        # For a unit that is constant in training, the differences leave rounding error, which would be fitted.
        firsts = [int(fold.train[0]) for fold in folds]
        differing = {row: masks.float() @ (responses != responses[row]).float() for row in set(firsts)}
        constant = torch.stack([differing[row][index] == 0 for index, row in enumerate(firsts)])
        return products.masked_fill_(constant[:, None], 0) if constant.any() else products


@dataclass(frozen=True)
class ReferenceImages:
    """Images that are not among the stimuli, on whose principal components a metric wants wide layers.

    Attributes:
        source: The `Path` of a folder or zip, the name of a dataset, or a function that yields sets of images.
            Such a function is called only when a layer needs it, and its sets are drawn from one after another.
        count: How many images are drawn.
        components: How many principal components are kept. A layer with no more features stays as it is.
    """

    source: Path | str | Callable[[], Iterable[Any]]
    count: int = 1000
    components: int = 1000


class Metric(ABC):  # noqa: B024
    """The base of all metrics. Subclass one of its kinds, which docs/plugins.md lists.

    Attributes:
        needs: What a dataset must have, from "responses", "repeats", "rdms", "labels", "folds", "choices",
            "conflicts" and "triplets". With "features", a wide layer keeps its raw features too.
        thread_safe: True if its methods change no state, and use no global random generator. Several layers are
            then scored at once, in threads. It is not inherited.
    """

    needs: ClassVar[Iterable[str]] = ()
    thread_safe: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.thread_safe = vars(cls).get("thread_safe", False)

    def reference_images(self) -> ReferenceImages | None:
        """Override to be handed each wide layer as its scores on the principal components of reference images."""
        return None


class ScoringMetric(Metric):
    """A metric that ranks models, with a statistic `raw` that a noise ceiling turns into `score`.

    Attributes:
        higher_is_better: False for an error or a distance. None if neither end is better, which ranks no model.
        scale: How `normalise` uses the ceiling. None for a statistic that is no correlation and has no ceiling.
    """

    higher_is_better: ClassVar[bool | None] = True
    scale: ClassVar[str | None] = None

    def normalise(self, raw: Any, ceiling: Any) -> Any:
        """The score for a value of `raw` and of the ceiling."""
        return raw / ceiling


@dataclass(frozen=True)
class Prediction:
    """An encoding metric's answer for one fold.

    Attributes:
        values: (test stimulus, unit), the predicted responses.
        inner_score: How good the layer is on the training stimuli alone, for a metric that sets `rates_layers`.
            With `rates_units`, it is (unit,).
    """

    values: Tensor | np.ndarray
    inner_score: float | Tensor = float("nan")


class EncodingMetric(ScoringMetric):
    """Predicts the responses to held-out stimuli. Only `predict` is required.

    Attributes:
        rates_layers: True if each prediction carries an `inner_score`, higher for a better layer. Otherwise the
            harness rates layers on stimuli that it holds out within each training set.
        pools_subjects: True to fit and summarise all subjects' units as one population.
        fits_ceiling_to_folds: True for a ceiling that allows for the size of the folds and for the baselines and
            gains of runs. False for the textbook split-half reliability over all stimuli.
        independent_units: True if no unit's prediction depends on another unit, so that they may come in blocks.
        rates_units: True if the `inner_score` is one for each unit. A block may then span several times.
    """

    needs: ClassVar[Iterable[str]] = ("responses",)
    scale: ClassVar[str | None] = "r2/ceiling"
    rates_layers: ClassVar[bool] = False
    pools_subjects: ClassVar[bool] = False
    fits_ceiling_to_folds: ClassVar[bool] = True
    independent_units: ClassVar[bool] = False
    rates_units: ClassVar[bool] = False

    @abstractmethod
    def predict(self, layer: Layer, fold: Fold) -> Tensor | np.ndarray:
        """Fit `fold.responses` on the layer's rows `fold.train`, and return (test stimulus, unit) for `fold.test`."""

    def predict_folds(self, layer: Layer, folds: Sequence[Fold]) -> Iterable[Prediction]:
        """A `Prediction` from the layer for each of the folds, in order. Override it to share work between them."""
        return (Prediction(self.predict(layer, fold)) for fold in folds)

    def statistic(self, predicted: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
        """(draw, unit), from (stimulus, unit) `predicted` and `observed`, and (draw, stimulus) `weights`.

        An observed NaN is missing. By default it is Pearson's r.
        """
        return weighted_correlation(predicted, observed, weights)

    def summarise(self, values: Tensor) -> Tensor:
        """Reduce the last two axes of `values`, (split, unit): by default to the median over units of the mean."""
        return nan_median(values.nanmean(-2))

    def normalise(self, raw: Any, ceiling: Any) -> Any:
        """The signed square of `raw` over the ceiling, which is a share of variance."""
        return raw * abs(raw) / ceiling

    def splits(self, design: Design) -> list[Split]:
        """The splits for a dataset's design. The harness drops from training whatever shares a tested group."""
        return default_splits(design)

    def halves(self, trials: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """For the ceiling: pairs of (stimulus, unit) means over half the repeats of (stimulus, repeat, unit) trials."""
        return balanced_halves(trials)


@dataclass(frozen=True)
class LinearMap:
    """A fit that predicts `layer.basis @ coefficients + intercept`.

    Attributes:
        coefficients: (column of the basis, unit).
        intercept: (unit,).
        inner_score: As in a `Prediction`.
    """

    coefficients: Tensor
    intercept: Tensor
    inner_score: float | Tensor = float("nan")

    @classmethod
    def through_the_mean(
        cls, layer: Layer, fold: Fold, coefficients: Tensor, inner_score: float | Tensor = float("nan")
    ) -> "LinearMap":
        """The map with these coefficients whose mean prediction from the layer is the fold's mean response."""
        # The basis sums to zero over all stimuli, so the few that do not train give the mean of those that do.
        centre = layer.basis.index_select(0, (fold.mask(layer.basis) == 0).nonzero()[:, 0]).sum(0) / -len(fold.train)
        return cls(coefficients, fold.mean - centre @ coefficients, inner_score)

    def predict(self, layer: Layer, rows: Tensor) -> Tensor:
        """(row, unit): the predicted responses to some rows of the layer."""
        return row_products(layer.basis[rows], self.coefficients.T).add_(self.intercept)


class LinearMetric(EncodingMetric):
    """An encoding metric whose fit is a linear map, which `calcarine.fit` can keep and apply to new images."""

    @abstractmethod
    def fit(self, layer: Layer, folds: Sequence[Fold]) -> Iterable[LinearMap]:
        """A map from the layer to the units for each of the folds, in order."""

    def predict(self, layer: Layer, fold: Fold) -> Tensor | np.ndarray:
        return next(self.predict_folds(layer, [fold])).values

    def predict_folds(self, layer: Layer, folds: Sequence[Fold]) -> Iterator[Prediction]:
        for fold, fitted in zip(folds, self.fit(layer, folds), strict=True):
            yield Prediction(fitted.predict(layer, fold.test), fitted.inner_score)


class SimilarityMetric(ScoringMetric):
    """Compares a value for every pair of stimuli between a layer and the brain, as RSA and CKA do.

    With "rdms" in `needs`, a dataset's own RDMs stand in for `observe`.

    Attributes:
        working_matrices: How many float64 (stimulus, stimulus) matrices scoring takes at once, for the memory plan.
    """

    needs: ClassVar[Iterable[str]] = ("responses",)
    scale: ClassVar[str | None] = "raw/ceiling"
    working_matrices: ClassVar[int] = 12

    @property
    def compares_ranks(self) -> bool:
        """Whether the statistic heeds only the order of the values. Ordinal RDMs are then pooled as ranks."""
        return False

    @abstractmethod
    def predict(self, layer: Layer) -> Tensor:
        """(stimulus, stimulus) for the layer, on a scale common to all layers, as several layers' pairs get mixed."""

    @abstractmethod
    def observe(self, responses: Tensor) -> Tensor:
        """(stimulus, stimulus), from one subject's (stimulus, unit) responses."""

    @abstractmethod
    def statistic(self, predicted: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
        """(draw,): how well the `predicted` and `observed` matrices agree under (draw, stimulus) `weights`.

        A pair of distinct stimuli weighs the product of their weights.
        """

    def quick_statistic(self, predicted: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
        """The same under resamples of one set of stimuli, for each layer's own interval. It may be an approximation."""
        return self.statistic(predicted, observed, weights)


@dataclass(frozen=True)
class Observer:
    """How a `TrialMetric` turns one subject's trials into a matrix.

    Attributes:
        matrix: A function from (stimulus, repeat, unit) to (stimulus, stimulus). It may get only some of the stimuli,
            and NaN in place of some trials. Each trial keeps its place along `repeat`, so runs can be told apart.
        note: A sentence for the result's note.
    """

    matrix: Callable[[Tensor], Tensor]
    note: str = ""


class TrialMetric(SimilarityMetric):
    """A similarity metric that observes single trials, in place of the means over repeats.

    Attributes:
        ceiling_from_subjects: True if several subjects give the ceiling by their agreement, not by their own repeats.
    """

    needs: ClassVar[Iterable[str]] = ("repeats",)
    ceiling_from_subjects: ClassVar[bool] = False

    @abstractmethod
    def observer(self, trials: Tensor) -> Observer:
        """The observer for all of one subject's (stimulus, repeat, unit) trials, which are NaN where missing."""

    def observe(self, responses: Tensor) -> Tensor:
        """(stimulus, stimulus), from one subject's (stimulus, repeat, unit) responses."""
        return self.observer(responses).matrix(responses)


class ChoiceMetric(ScoringMetric):
    """Compares the classes that a model chose with a subject's. The ceiling is the same between two subjects.

    A statistic with a ceiling must be 0 by chance. For any other, set `scale` to None.
    """

    needs: ClassVar[Iterable[str]] = ("choices",)
    scale: ClassVar[str | None] = "raw/ceiling"

    @abstractmethod
    def statistic(self, predicted: Tensor, observed: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
        """(draw,), from the (trial,) classes `predicted`, `observed` and `truth`, under (draw, trial) `weights`.

        A class is a place in the recording's `choices.classes`, or -1 for no answer.
        """


class BiasMetric(ScoringMetric):
    """Describes one observer's choices. It has an interval, and the subjects' value as `peers`, but ranks nothing."""

    needs: ClassVar[Iterable[str]] = ("choices",)
    higher_is_better: ClassVar[bool | None] = None

    @abstractmethod
    def statistic(self, chosen: Tensor, truth: Tensor, texture: Tensor, weights: Tensor) -> Tensor:
        """(draw,), from the (trial,) classes `chosen`, `truth` and `texture`, under (draw, trial) `weights`.

        The classes are as for a `ChoiceMetric`. `texture` is `truth` for an image with no conflicting cue.
        """


class TripletMetric(ScoringMetric):
    """Predicts the odd one out of three stimuli. `raw` is the share of a subject's choices that it gets right."""

    needs: ClassVar[Iterable[str]] = ("triplets",)
    scale: ClassVar[str | None] = "(raw - 1/3)/(ceiling - 1/3)"

    @abstractmethod
    def predict(self, layer: Layer, triplets: Tensor) -> Tensor:
        """(triplet, 3): 1 for the odd one among each of the (triplet, 3) rows, or shares of 1 where they tie."""

    def normalise(self, raw: Any, ceiling: Any) -> Any:
        """How far `raw` is on the way from chance to the ceiling."""
        return (raw - 1 / 3) / (ceiling - 1 / 3)


class DescriptiveMetric(Metric):
    """Describes each layer. It is not ranked, and no layer is chosen: the cell shows the last one.

    Attributes:
        headline: The name of the scalar that stands for a layer.
    """

    headline: ClassVar[str]

    @abstractmethod
    def describe(self, layer: Layer, recording: Recording) -> xr.Dataset:
        """Labelled arrays for the layer, with `headline` among them. In the recording, copies share a group."""
