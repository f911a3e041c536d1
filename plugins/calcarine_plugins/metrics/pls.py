"""Partial least squares from inner products alone, for many folds at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from calcarine import Fold, Layer, LinearMap, LinearMetric
from calcarine_plugins.metrics.directions import top_eigenvectors

BATCH_VALUES = 2**24

# From M = Y'KY (fold, unit, unit) and each unit's axis in that space, to a component's direction (fold, unit).
Direction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PLS(LinearMetric):
    """One joint fit for all units, centred and not scaled. A layer of lower rank uses the components it has."""

    components: PositiveInt = 25

    def direction(self, products: Tensor, first_unit: Tensor) -> Tensor:
        return top_eigenvectors(products)

    def fit(self, layer: Layer, folds: Sequence[Fold]) -> Iterator[LinearMap]:
        step = max(1, BATCH_VALUES // (layer.n_stimuli * folds[0].n_units))
        for start in range(0, len(folds), step):
            batch = folds[start : start + step]
            responses = torch.stack([fold.padded() for fold in batch])
            masks = torch.stack([fold.mask(responses) for fold in batch])
            duals, loadings = pls_components(layer, responses, masks, self.components, self.direction)
            for fold, dual, loading in zip(batch, duals, loadings, strict=True):
                weights = (dual @ layer.features).T if layer.narrow else dual.T
                yield LinearMap.through_the_mean(layer, fold, weights @ loading)


def pls_components(
    layer: Layer, responses: Tensor, masks: Tensor, count: int, direction: Direction
) -> tuple[Tensor, Tensor]:
    """Dual weights (fold, component, stimulus) and loadings (fold, component, unit).

    `responses` is (fold, stimulus, unit), centred, and zero where `masks` (fold, stimulus) is. The centred
    predictions are K duals' loadings. Neither K nor the responses are deflated, only Y'KY, by a rank-2 update.
    """
    n_folds, n_stimuli, n_units = responses.shape
    count = min(count, layer.n_features, n_stimuli - 1)
    first_varying = (responses.abs().amax(1) > 1e-12 * responses.abs().amax((1, 2))[:, None]).int().argmax(1)
    first_unit = torch.nn.functional.one_hot(first_varying, n_units).to(responses.dtype)
    y = responses
    if n_units > n_stimuli:
        # The units span no more dimensions than there are stimuli.
        axes, triangle = torch.linalg.qr(responses.mT)
        y, first_unit = triangle.mT * masks[..., None], (first_unit[:, None] @ axes)[:, 0]

    def kernel(rows: Tensor) -> Tensor:
        """Each fold's row times its own centred Gram matrix."""
        product = (rows @ layer.features) @ layer.features.T if layer.narrow else rows @ layer.gram
        return (product - (product * masks).sum(1, keepdim=True) / masks.sum(1, keepdim=True)) * masks

    def without(scores: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        overlap = rows[:, None] @ scores.mT
        return rows - (overlap @ scores)[:, 0], overlap

    projected = y.mT @ layer.basis
    products = projected @ (projected.mT if layer.narrow else y)
    scores, duals = y.new_zeros(2, n_folds, count, n_stimuli)
    total = torch.linalg.vector_norm(y, dim=(1, 2)) ** 2
    for index in range(count):
        earlier = scores[:, :index]
        mixture, _ = without(earlier, (direction(products, first_unit)[:, None] @ y.mT)[:, 0])
        score = kernel(mixture)
        size = mixture.square().sum(1)
        alive = ((score * mixture).sum(1) > layer.noise_floor * size) & (size > 1e-20 * total)
        if not alive.any():
            break
        score, overlap = without(earlier, score)
        scale = torch.where(alive, 1 / score.norm(dim=1), 0.0)[:, None]
        duals[:, index] = (mixture - (overlap @ duals[:, :index])[:, 0]) * scale
        scores[:, index] = score = score * scale

        image, _ = without(earlier, kernel(score))
        loading, cross = (torch.stack([score, image], dim=1) @ y).unbind(1)
        cross = cross - 0.5 * (score * image).sum(1, keepdim=True) * loading
        products.baddbmm_(torch.stack([loading, cross], dim=2), torch.stack([cross, loading], dim=1), alpha=-1)
    return duals, scores @ responses
