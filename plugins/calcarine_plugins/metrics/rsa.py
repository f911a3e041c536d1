"""Representational similarity analysis: Spearman's correlation between correlation-distance RDMs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from calcarine import Layer, SimilarityMetric

BATCH_VALUES = 2**19


class Ranking:
    """The order of some values, from which their ranks under any weights follow without sorting again."""

    def __init__(self, values: Tensor) -> None:
        on_cpu = values.device.type == "cpu"  # where numpy sorts several times faster
        self.order = torch.from_numpy(values.numpy().argsort()) if on_cpu else values.argsort()
        ordered = values[self.order]
        _, run, lengths = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        self.tied = (lengths[run] > 1).nonzero()[:, 0]
        ends = lengths.cumsum(0)[run[self.tied]]
        self.first, self.last = ends - lengths[run[self.tied]], ends - 1

    def centred_ranks(self, weights: Tensor) -> Tensor:
        """Mid-ranks less their mean, for (draw, value) weights. Both are in sorted order."""
        upper = weights.cumsum(1)
        ranks = torch.add(upper, weights, alpha=-0.5)
        if len(self.tied):
            ranks[:, self.tied] = (upper[:, self.first] - weights[:, self.first] + upper[:, self.last]) / 2
        return ranks.sub_(upper[:, -1:] / 2)


def weighted_spearman(predicted: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
    """(draw,), over the pairs above the diagonal that both matrices have. A constant prediction gives 0."""
    rows, columns = (predicted.isfinite() & observed.isfinite()).triu(1).nonzero().T
    if not len(rows):
        return weights.new_full((len(weights),), torch.nan)
    model = Ranking(predicted[rows, columns])
    rows, columns = rows[model.order], columns[model.order]
    brain = Ranking(observed[rows, columns])

    def pick(values: Tensor, index: Tensor) -> Tensor:
        return values.gather(1, index.expand(len(values), -1))

    correlations = []
    for batch in weights.float().split(max(2, BATCH_VALUES // len(rows))):
        in_model_order = pick(batch, rows).mul_(pick(batch, columns))
        pair_weights = pick(in_model_order, brain.order)
        x = pick(model.centred_ranks(in_model_order), brain.order)
        y = brain.centred_ranks(pair_weights)
        x_spread = (x.square().mul_(pair_weights)).sum(1).double()
        weighted = pair_weights.mul_(y)
        y_spread, covariance = y.mul_(weighted).sum(1).double(), x.mul_(weighted).sum(1).double()
        r = torch.where(x_spread > 0, covariance / (x_spread * y_spread).sqrt(), 0.0)
        correlations.append(torch.where(y_spread > 0, r, torch.nan))
    return torch.cat(correlations)


@dataclass(frozen=True)
class RSA(SimilarityMetric):
    needs = ("rdms",)

    def predict(self, layer: Layer) -> Tensor:
        """The RDM as ranks from 0 to 1, which puts all layers on one scale."""
        # Rounded, so that distances which are equal but for float64 error tie.
        distances = (1 - layer.correlations()).round(decimals=12)
        rows, columns = torch.triu_indices(len(distances), len(distances), 1, device=distances.device)
        ranking = Ranking(distances[rows, columns])
        ranks = torch.zeros_like(distances)
        ranks[rows[ranking.order], columns[ranking.order]] = (
            ranking.centred_ranks(distances.new_ones(1, len(rows)))[0] / len(rows) + 0.5
        )
        return ranks + ranks.T

    def observe(self, responses: Tensor) -> Tensor:
        return (1 - torch.corrcoef(responses)).round(decimals=12)

    def statistic(self, predicted: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
        return weighted_spearman(predicted, observed, weights)
