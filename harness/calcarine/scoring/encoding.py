"""Cross-validate an encoding metric. Each split picks its layer on its own training stimuli."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from calcarine.compute import Compute
from calcarine.errors import CalcarineError
from calcarine.extraction.extract import reduce_array
from calcarine.metric import EncodingMetric
from calcarine.results.uncertainty import Estimate
from calcarine.scoring.ceilings import unit_ceiling
from calcarine.scoring.outcome import Ceiling, LayerSource, Outcome
from calcarine.scoring.splits import Split, sealed
from calcarine.scoring.statistics import filled
from calcarine.scoring.subject_folds import HalfFits, SubjectFolds
from calcarine.scoring.target import Target


def evaluate_encoding(
    metric: EncodingMetric, names: Sequence[str], load: LayerSource, target: Target, in_full: bool
) -> Outcome:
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
        layer_raw.append(float(_raws(subjects, predictions).mean()))
        chosen = chosen or list(predictions)
        merit = np.mean(merits, axis=0)
        if len(names) > 1 and np.isnan(merit).any():
            raise CalcarineError(f"The metric rates layers itself, but gave the layer {name!r} no merit.")
        for index in np.flatnonzero(merit > best):
            best[index], picks[index] = merit[index], name
            for kept, offered in zip(chosen, predictions, strict=True):
                kept[index] = offered[index]

    if not in_full:
        return Outcome(float(_raws(subjects, chosen).mean()), layer_raw, picks)

    halves: list[dict[int, HalfFits]] = [{} for _ in subjects]
    for name in dict.fromkeys(picks):
        layer = layer if layer.name == name else load(name)
        for subject, own in zip(subjects, halves, strict=True):
            own |= subject.half_fits(layer, [index for index, pick in enumerate(picks) if pick == name])

    ceiling, peers = Ceiling(), None
    if metric.scale:
        ceiling = target.remembered("ceiling", metric, lambda: unit_ceiling(metric, target, populations, splits))
    if len(subjects) > 1:
        peers = target.remembered("peers", metric, lambda: _from_other_subjects(subjects, target))
    estimate = _estimate(subjects, chosen, halves, target)
    return Outcome(estimate.mean, layer_raw, picks, _arrays(target, splits, subjects, chosen), estimate, ceiling, peers)


def _raws(subjects: Sequence[SubjectFolds], predictions: Sequence[list[Tensor]]) -> Tensor:
    return torch.stack([subject.raw(own) for subject, own in zip(subjects, predictions, strict=True)])


def _estimate(
    subjects: Sequence[SubjectFolds], chosen: Sequence[list[Tensor]], halves: list[dict[int, HalfFits]], target: Target
) -> Estimate:
    each = zip(subjects, chosen, halves, strict=True)
    resampled = torch.stack([subject.resampled(own, fits, target.resamples) for subject, own, fits in each], dim=2)
    return target.resamples.estimate(_raws(subjects, chosen), resampled, pairwise=False)


def _from_other_subjects(subjects: Sequence[SubjectFolds], target: Target) -> Estimate | None:
    """Each subject, predicted from all the others' units as if they were a layer."""
    seen = np.array([subject.population.seen for subject in subjects])
    if (seen.sum(0) == 1).any():
        return None  # some stimuli were shown to one subject alone
    chosen, halves = [], []
    for subject in subjects:
        others = torch.cat([filled(at.population.responses) for at in subjects if at is not subject], dim=1)
        layer = reduce_array("other subjects", others.cpu().numpy(), Compute(target.device, 0))
        chosen.append(subject.predict(layer, rate=False)[0])
        halves.append(subject.half_fits(layer, range(len(subject.splits))))
    return _estimate(subjects, chosen, halves, target)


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
