"""How well any model could do, given the noise. A ceiling that noise alone could give is not used."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from calcarine.metric import EncodingMetric, SimilarityMetric
from calcarine.scoring.outcome import Ceiling
from calcarine.scoring.statistics import balanced_halves, nan_median, spearman_brown, weighted_correlation
from calcarine.scoring.target import Population, Target

# Below this, dividing by a reliability magnifies its error more than it corrects the score.
LEAST_RELIABILITY = 0.1
STANDARD_ERRORS_ABOVE_CHANCE = 3
NULL_SHUFFLES = 20


def _ceiling_rows(target: Target, population: Population) -> np.ndarray:
    """In the order of their ids, so that the halves do not depend on how rows were listed."""
    design = target.design
    kept = population.seen if design.own_split is None else population.seen & (design.own_split != "train")
    return design.order[kept[design.order]]


def _unusable(what: str, value: float) -> Ceiling:
    return Ceiling(note=f"No usable ceiling: the {what} is {value:.2f}, too near what noise alone gives.")


def unit_ceiling(metric: EncodingMetric, target: Target, populations: Sequence[Population]) -> Ceiling:
    """Spearman-Brown split-half reliability, summarised over units as the metric's own statistic is."""
    if not target.has_repeats:
        return Ceiling()
    reliabilities, chance = [], []
    for population in populations:
        trials = target.trials(population, _ceiling_rows(target, population))
        ones = trials.new_ones(1, len(trials))
        correlations = []
        for first, second in metric.halves(trials):
            correlations.append(weighted_correlation(first, second, ones)[0])
        reliabilities.append(float(metric.summarise(spearman_brown(torch.stack(correlations)))))
        chance.append(_chance_spread(first, second))
    reliability = float(np.mean(reliabilities))
    if np.isnan(reliability):
        return Ceiling(note="No ceiling: too few stimuli were repeated.")
    threshold = STANDARD_ERRORS_ABOVE_CHANCE * float(np.linalg.norm(chance)) / len(chance)
    if reliability < LEAST_RELIABILITY or reliability / (2 - reliability) < threshold:
        return _unusable("split-half reliability", reliability)
    return Ceiling(reliability)


def _chance_spread(first: Tensor, second: Tensor) -> float:
    """The spread of the median correlation between halves whose stimuli are mismatched."""
    repeated = second.isfinite().any(1)
    first, second = first[repeated], second[repeated]
    if not len(first):
        return np.nan
    random, ones = np.random.RandomState(0), first.new_ones(1, len(first))
    shuffled = (second[random.permutation(len(second))] for _ in range(NULL_SHUFFLES))
    return float(nan_median(torch.cat([weighted_correlation(first, at, ones) for at in shuffled])).std())


def pair_ceiling(metric: SimilarityMetric, target: Target, observed: Sequence[Tensor], weights: Tensor) -> Ceiling:
    """Bounds from the subjects' agreement; for one subject, the root of the split-half reliability.

    `weights` is (subject, stimulus): 1 for the stimuli that are scored.
    """
    count = float(weights.sum(1).mean())
    threshold = STANDARD_ERRORS_ABOVE_CHANCE / np.sqrt(count * (count - 1) / 2)
    if len(observed) > 1:
        total, present = observed[0].new_zeros(2, *observed[0].shape)
        for own in observed:
            total += own.nan_to_num()
            present += own.isfinite()
        high, low = [], []
        for own, weight in zip(observed, weights[:, None], strict=True):
            others = (total - own.nan_to_num()) / (present - own.isfinite().double())
            high.append(float(metric.statistic(total / present, own, weight)))
            low.append(float(metric.statistic(others, own, weight)))
        if not np.mean(low) > threshold / np.sqrt(len(observed)):
            return _unusable("agreement between subjects", float(np.mean(low)))
        return Ceiling(float(np.mean(high)), float(np.mean(low)))

    if not target.has_repeats:
        return Ceiling()
    population = target.subjects[0]
    agreements = []
    for first, second in balanced_halves(target.trials(population, _ceiling_rows(target, population))):
        repeated = second.isfinite().any(1)
        if repeated.sum() < 4:
            return Ceiling(note="No ceiling: too few stimuli were repeated.")
        halves = [metric.observe(filled(half[repeated])) for half in (first, second)]
        agreements.append(metric.statistic(halves[0], halves[1], first.new_ones(1, len(halves[0]))))
    agreement = torch.cat(agreements).mean()
    reliability = float(spearman_brown(agreement))
    if not (reliability >= LEAST_RELIABILITY and agreement > threshold):
        return _unusable("split-half reliability", reliability)
    return Ceiling(reliability**0.5)


def filled(responses: Tensor) -> Tensor:
    """(stimulus, unit), with each unit's mean in place of its missing responses."""
    return torch.where(responses.isnan(), responses.nanmean(0).nan_to_num(), responses)
