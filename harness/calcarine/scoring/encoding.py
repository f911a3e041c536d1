"""Cross-validate an encoding metric. Each split picks its layer on its own training stimuli."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from calcarine.errors import CalcarineError, NotApplicableError
from calcarine.layer import Layer
from calcarine.metric import EncodingMetric, Prediction
from calcarine.scoring.ceilings import unit_ceiling
from calcarine.scoring.folds import make_folds
from calcarine.scoring.outcome import Ceiling, LayerSource, Outcome
from calcarine.scoring.splits import Split, inner_splits, sealed
from calcarine.scoring.target import Population, Target

# Responses handed to a metric at once, where its units are independent.
BLOCK_VALUES = 2**23


class SubjectFolds:
    """One population's share of the splits."""

    def __init__(self, metric: EncodingMetric, population: Population, splits: list[Split], groups: np.ndarray):
        self.metric, self.population, self.groups = metric, population, groups
        seen = population.seen
        self.splits = [Split(split.train[seen[split.train]], split.test[seen[split.test]]) for split in splits]
        if any(len(np.unique(groups[split.train])) < 2 for split in self.splits):
            raise NotApplicableError(f"The subject {population.subject!r} saw too few stimuli to train on.")
        self.inner = inner_splits(self.splits, groups)

    def predict(self, layer: Layer, rate: bool) -> tuple[list[Tensor], np.ndarray]:
        """Each split's held-out predictions and, with `rate`, the layer's merit on its training stimuli."""
        validate = rate and not self.metric.rates_layers
        extra = [split for group in self.inner for split in group] if validate else []
        values, merits = self._fit(layer, self.splits + extra)
        if validate:
            ratings = iter(map(self._rating, values[len(self.splits) :], extra))
            merits = np.array([np.mean([next(ratings) for _ in group]) for group in self.inner])
        return values[: len(self.splits)], merits

    def _fit(self, layer: Layer, splits: list[Split]) -> tuple[list[Tensor], np.ndarray]:
        responses = self.population.responses
        step = max(1, BLOCK_VALUES // len(responses)) if self.metric.independent_units else responses.shape[1]
        blocks: list[list[Tensor]] = [[] for _ in splits]
        merits = np.zeros(len(splits))
        for block in responses.split(step, dim=1):
            predictions = self.metric.predict_folds(layer, make_folds(splits, self.groups, block))
            for index, (split, prediction) in enumerate(zip(splits, predictions, strict=True)):
                blocks[index].append(_checked(prediction, (len(split.test), block.shape[1]), layer))
                merits[index] += prediction.merit * block.shape[1] / responses.shape[1]
        return [torch.cat(columns, dim=1) for columns in blocks], merits

    def _rating(self, predicted: Tensor, split: Split) -> float:
        rating = float(self._statistic(predicted, split, None).nanmean().nan_to_num())
        return rating if self.metric.higher_is_better else -rating

    def _statistic(self, predicted: Tensor, split: Split, weights: Tensor | None) -> Tensor:
        own = predicted.new_ones(1, len(split.test)) if weights is None else weights[:, split.test]
        if not len(split.test):
            return predicted.new_full((len(own), predicted.shape[1]), torch.nan)
        return torch.as_tensor(self.metric.statistic(predicted, self.population.responses[split.test], own))

    def statistics(self, predictions: Sequence[Tensor], weights: Tensor | None = None) -> Tensor:
        """(draw, split, unit), under (draw, stimulus) weights or with every stimulus counted once."""
        pairs = zip(predictions, self.splits, strict=True)
        return torch.stack([self._statistic(predicted, split, weights) for predicted, split in pairs], dim=1)


def _checked(prediction: Prediction, shape: tuple[int, int], layer: Layer) -> Tensor:
    values = torch.as_tensor(prediction.values, dtype=torch.float64, device=layer.pooled.device)
    if values.ndim == 1 and shape[1] == 1:
        values = values[:, None]
    if values.shape != shape or not values.isfinite().all():
        raise CalcarineError(
            f"On the layer {layer.name!r} the metric must predict finite (test stimulus, unit) values, {shape}. "
            f"It gave {tuple(values.shape)}, of which {int((~values.isfinite()).sum())} are not finite."
        )
    return values


def evaluate_encoding(metric: EncodingMetric, names: Sequence[str], load: LayerSource, target: Target) -> Outcome:
    populations = target.pooled if metric.pools_subjects else target.subjects
    splits = sealed(metric.splits(target.design), target.design.groups)
    subjects = [SubjectFolds(metric, population, splits, target.design.groups) for population in populations]

    best = np.full(len(splits), -np.inf)
    picks = [names[0]] * len(splits)
    chosen: list[list[Tensor]] = []
    layer_raw = []
    for name in names:
        layer = load(name)
        predictions, merits = zip(*(at.predict(layer, rate=len(names) > 1) for at in subjects), strict=True)
        layer_raw.append(float(np.mean(list(_subject_raws(subjects, predictions)))))
        chosen = chosen or list(predictions)
        merit = np.mean(merits, axis=0)
        if len(names) > 1 and np.isnan(merit).any():
            raise CalcarineError(f"The metric rates layers itself, but gave the layer {name!r} no merit.")
        for index in np.flatnonzero(merit > best):
            best[index], picks[index] = merit[index], name
            for kept, offered in zip(chosen, predictions, strict=True):
                kept[index] = offered[index]

    subject_raw = list(_subject_raws(subjects, chosen))
    ceiling = Ceiling()
    if metric.scale:
        ceiling = target.remembered(("ceiling", id(metric)), lambda: unit_ceiling(metric, target, populations))
    arrays = _arrays(target, splits, subjects, chosen).assign(subject_raw=("subject", subject_raw))
    return Outcome(float(np.mean(subject_raw)), layer_raw, picks, ceiling, arrays)


def _subject_raws(subjects: Sequence[SubjectFolds], predictions: Sequence[list[Tensor]]) -> Iterator[float]:
    for subject, own in zip(subjects, predictions, strict=True):
        yield float(subject.metric.summarise(subject.statistics(own)))


def _arrays(
    target: Target, splits: list[Split], subjects: Sequence[SubjectFolds], chosen: Sequence[list[Tensor]]
) -> xr.Dataset:
    """Per-unit scores, and the held-out predictions of every split, one after another."""
    recording = target.recording
    assert recording.unit_ids is not None
    tested = np.concatenate([split.test for split in splits])
    unit_raw = np.full(len(recording.unit_ids), np.nan)
    predicted = np.full((len(tested), len(unit_raw)), np.nan, np.float32)
    for subject, own in zip(subjects, chosen, strict=True):
        population = subject.population
        unit_raw[population.units] = subject.statistics(own)[0].nanmean(0).cpu().numpy()
        predicted[np.ix_(population.seen[tested], population.units)] = torch.cat(own).cpu().numpy()
    return xr.Dataset(
        {"unit_raw": ("unit", unit_raw), "predicted": (("held_out", "unit"), predicted)},
        {
            "unit": recording.unit_ids,
            "subject": [subject.population.subject for subject in subjects],
            "held_out_stimulus": ("held_out", recording.stimulus_ids[tested]),
            "held_out_fold": ("held_out", np.repeat(range(len(splits)), [len(s.test) for s in splits])),
        },
    )
