"""Linear centred kernel alignment, from the unbiased estimator of HSIC."""

from dataclasses import dataclass

import torch
from torch import Tensor

from calcarine import Layer, SimilarityMetric
from calcarine.linalg import row_products


@dataclass(frozen=True)
class CKA(SimilarityMetric):
    """HSIC(K, L) / sqrt(HSIC(K, K) HSIC(L, L)), for the Gram matrices of a layer and of the responses.

    This is linear CKA (Kornblith et al. 2019), with the unbiased estimator of HSIC (Song et al. 2012).
    """

    thread_safe = True

    def predict(self, layer: Layer) -> Tensor:
        return _standardised(layer.gram)

    def observe(self, responses: Tensor) -> Tensor:
        centred = responses - responses.mean(0)
        return _standardised(centred @ centred.T)

    def statistic(self, predicted: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
        weights = weights.double()
        model, brain = (weighted_hsic(matrix, matrix, weights) for matrix in (predicted, observed))
        alignment = weighted_hsic(predicted, observed, weights) / (model * brain).sqrt()
        return torch.where(brain > 0, torch.where(model > 0, alignment, 0.0), torch.nan)


def weighted_hsic(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Return HSIC as (draw,), for two (stimulus, stimulus) matrices with zero diagonals and (draw, stimulus) weights.

    It is the U-statistic in which each pair, triple and quadruple of distinct stimuli carries the product of their
    weights. With weights of 0 and 1 it is the usual estimator on that subset.
    """
    squares = weights.square()
    p1, p2, p3, p4 = (weights.pow(power).sum(1) for power in (1, 2, 3, 4))
    first_sums = row_products(weights, first.T)
    second_sums = first_sums if second is first else row_products(weights, second.T)
    joint = first * second
    joint_sums = row_products(weights, joint.T)
    # For each stimulus, the sum over its two distinct partners.
    forks = first_sums * second_sums - row_products(squares, joint.T)

    pairs = (weights * joint_sums).sum(1)
    triples = (weights * forks).sum(1)
    quadruples = (weights * first_sums).sum(1) * (weights * second_sums).sum(1)
    quadruples -= 4 * (squares * forks).sum(1) + 2 * (squares * (first_sums * second_sums - forks)).sum(1)
    return (
        pairs / (p1**2 - p2)
        - 2 * triples / (p1**3 - 3 * p1 * p2 + 2 * p3)
        + quadruples / (p1**4 - 6 * p1**2 * p2 + 3 * p2**2 + 8 * p1 * p3 - 6 * p4)
    )


def _standardised(gram: Tensor) -> Tensor:
    """Give the matrix a zero diagonal, rows that sum to zero and a mean square of 1. CKA is unchanged."""
    n, hollow = len(gram), gram.clone().fill_diagonal_(0)
    sums = hollow.sum(0)
    centred = (hollow - (sums + sums[:, None]) / (n - 2) + sums.sum() / ((n - 1) * (n - 2))).fill_diagonal_(0)
    return centred * n / (float(centred.norm()) or 1.0)
