"""How well any model could do, given the noise. A ceiling that noise alone could give is not used."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from calcarine.metric import EncodingMetric
from calcarine.results.uncertainty import Estimate
from calcarine.scoring.observed import Observed
from calcarine.scoring.outcome import Ceiling
from calcarine.scoring.statistics import balanced_halves, filled, nan_median, spearman_brown, weighted_correlation
from calcarine.scoring.target import Population, Target

# Below this, dividing by a reliability magnifies its error more than it corrects the score.
LEAST_RELIABILITY = 0.1
STANDARD_ERRORS_ABOVE_CHANCE = 3
NULL_SHUFFLES = 20
TOO_FEW_REPEATS = Ceiling(note="No ceiling: too few stimuli were repeated.")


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
    summaries, chance = [], []
    for population in populations:
        rows = _ceiling_rows(target, population)
        if len(rows) < 3:
            return TOO_FEW_REPEATS
        trials = target.trials(population, rows)
        weights = torch.cat([trials.new_ones(1, len(rows)), target.resamples.weights()[:, rows]])
        correlations = []
        for first, second in metric.halves(trials):
            correlations.append(weighted_correlation(first, second, weights))
        draws = zip(*(each.split(16) for each in correlations), strict=True)
        summaries.append(torch.cat([metric.summarise(spearman_brown(torch.stack(at, dim=1))) for at in draws]))
        chance.append(_chance_spread(first, second))

    values = torch.stack(summaries, dim=1)
    reliability = float(values[0].mean())
    if np.isnan(reliability):
        return TOO_FEW_REPEATS
    threshold = STANDARD_ERRORS_ABOVE_CHANCE * float(np.linalg.norm(chance)) / len(chance)
    if reliability < LEAST_RELIABILITY or reliability / (2 - reliability) < threshold:
        return _unusable("split-half reliability", reliability)
    return Ceiling(target.resamples.estimate(values[0], values[1:].view(2, -1, len(chance)), pairwise=False))


def _chance_spread(first: Tensor, second: Tensor) -> float:
    """The spread of the median correlation between halves whose stimuli are mismatched."""
    repeated = second.isfinite().any(1)
    first, second = first[repeated], second[repeated]
    if not len(first):
        return np.nan
    random, ones = np.random.RandomState(0), first.new_ones(1, len(first))
    shuffled = (second[random.permutation(len(second))] for _ in range(NULL_SHUFFLES))
    return float(nan_median(torch.cat([weighted_correlation(first, at, ones) for at in shuffled])).std())


def _chance_agreement(n_stimuli: float) -> float:
    return STANDARD_ERRORS_ABOVE_CHANCE / np.sqrt(n_stimuli * (n_stimuli - 1) / 2)


def subjects_ceiling(observed: Observed, peers: Estimate, tested: Tensor, target: Target) -> Ceiling:
    """Each subject against the mean of all (the upper bound), and against the mean of the others (the lower)."""
    n_stimuli = float((tested * observed.seen).sum(1).mean())
    if not peers.mean > _chance_agreement(n_stimuli) / np.sqrt(len(observed.subjects)):
        return _unusable("agreement between subjects", peers.mean)
    return Ceiling(observed.estimate(observed.group_means(leave_out=False), tested, target.resamples), peers.mean)


def repeats_ceiling(observed: Observed, target: Target) -> Ceiling:
    """For one subject: the root of the Spearman-Brown agreement between the matrices of two halves."""
    if not target.has_repeats:
        return Ceiling()
    metric, population = observed.metric, target.subjects[0]
    rows = _ceiling_rows(target, population)
    agreements = []
    for index, (first, second) in enumerate(balanced_halves(target.trials(population, rows))):
        repeated = second.isfinite().any(1)
        if repeated.sum() < 4:
            return TOO_FEW_REPEATS
        weights = first.new_ones(1, int(repeated.sum()))
        if index == 0:  # one pair of halves is enough to see how the agreement depends on the stimuli
            weights = torch.cat([weights, target.resamples.weights()[:, rows][:, repeated]])
        one, other = (metric.observe(filled(half[repeated])) for half in (first, second))
        agreements.append(metric.statistic(one, other, weights))

    agreement = torch.stack([each[0] for each in agreements]).mean()
    reliability = float(spearman_brown(agreement))
    if not (reliability >= LEAST_RELIABILITY and agreement > _chance_agreement(float(repeated.sum()))):
        return _unusable("split-half reliability", reliability)
    values = spearman_brown(agreements[0] - agreements[0][0] + agreement).clamp(min=0).sqrt()
    return Ceiling(target.resamples.estimate(values[:1], values[1:].view(2, -1, 1), pairwise=True))
