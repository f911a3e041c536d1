"""Partial least squares for many folds at once, in whichever space is smaller: stimuli or features.

Each component's direction is the leading eigenvector of M = Y'XX'Y, units by units. Only M is deflated, by a rank-2
update.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import one_hot, pad

from calcarine import Fold, Layer, LinearMap, LinearMetric
from calcarine.linalg import row_products

BATCH_VALUES = 2**24  # the most responses or cross-products held for one batch of folds
CACHED_VALUES = 2**20  # the features in a block that fits in the CPU's cache
SQUARE_UP_TO = 96  # the most units for which repeated squaring is used in place of Lanczos's method
LANCZOS_STEPS = 24
POWER_STEPS_AT_ONCE = 32

Direction = Callable[[Tensor, Tensor], Tensor]  # as `PLS.direction`


@dataclass(frozen=True)
class PLS(LinearMetric):
    """Partial least squares regression (Wold et al. 2001), for all units jointly, centred and not scaled.

    Each component is the direction in the features that covaries most with what is left of the responses.

    Args:
        components: How many to fit. A layer of lower rank uses as many as it has.
    """

    components: PositiveInt = 25

    thread_safe = True

    def direction(self, products: Tensor, first_unit: Tensor) -> Tensor:
        """Return the next component's (fold, unit) direction, from M and the axis of the first unit that varies."""
        return top_eigenvectors(products)

    def fit(self, layer: Layer, folds: Sequence[Fold]) -> Iterator[LinearMap]:
        count = min(self.components, layer.n_features, layer.n_stimuli - 1)
        solve = _among_features if layer.narrow else _among_stimuli
        step = max(1, BATCH_VALUES // (layer.basis.shape[1] * folds[0].n_units))
        for start in range(0, len(folds), step):
            batch = folds[start : start + step]
            masks = torch.stack([fold.mask(layer.basis) for fold in batch])
            # The targets are X'Y for a narrow layer and Y for a wide one. The loadings are `to_loadings @ targets`.
            if layer.narrow:
                targets = Fold.cross_products(batch, layer.features)
            else:
                targets = torch.stack([fold.padded() for fold in batch])
            weights, to_loadings = solve(layer, *_fewest_units(targets), masks, count, self.direction)
            for fold, weight, loadings in zip(batch, weights, to_loadings @ targets, strict=True):
                yield LinearMap.through_the_mean(layer, fold, weight.T @ loadings)


def _among_stimuli(
    layer: Layer, y: Tensor, first_unit: Tensor, masks: Tensor, count: int, direction: Direction
) -> tuple[Tensor, Tensor]:
    """Return dual weights and orthonormal scores, both (fold, component, stimulus), from Y (fold, stimulus, unit)."""
    products = row_products(y.mT, layer.gram.T) @ y
    duals, scores = y.new_zeros(2, len(y), count, layer.n_stimuli)
    total = torch.linalg.vector_norm(y, dim=(1, 2)) ** 2
    for index in range(count):
        earlier = scores[:, :index]
        mixture = _project_out((direction(products, first_unit)[:, None] @ y.mT)[:, 0] * masks, earlier, earlier)
        image, size = _centred(row_products(mixture, layer.gram.T), masks), mixture.square().sum(1)
        alive = ((image * mixture).sum(1) > layer.noise_floor * size) & (size > 1e-20 * total)
        if not alive.any():
            break
        score = _project_out(image, earlier, earlier)
        scale = torch.where(alive, 1 / score.norm(dim=1), 0.0)[:, None]
        duals[:, index] = (mixture - ((image[:, None] @ earlier.mT) @ duals[:, :index])[:, 0]) * scale
        scores[:, index] = score = score * scale

        image = _centred(row_products(score, layer.gram.T), masks)
        loading, cross = (torch.stack([score, _project_out(image, earlier, earlier)], dim=1) @ y).unbind(1)
        _deflate(products, loading, cross, (score * image).sum(1))
    return duals, scores


def _among_features(
    layer: Layer, xy: Tensor, first_unit: Tensor, masks: Tensor, count: int, direction: Direction
) -> tuple[Tensor, Tensor]:
    """Return as both results the (fold, component, feature) weights of orthonormal scores, from X'Y."""
    products, project = xy.mT @ xy, _projector(layer.features, masks)
    weights, patterns = xy.new_zeros(2, len(xy), count, layer.n_features)
    total = torch.linalg.vector_norm(xy, dim=(1, 2))
    for index in range(count):
        rotations, earlier = weights[:, :index], patterns[:, :index]
        covariance = _project_out((direction(products, first_unit)[:, None] @ xy.mT)[:, 0], rotations, earlier)
        weight = _project_out(covariance, earlier, rotations)
        length, pattern = project(weight)
        size = weight.norm(dim=1)
        alive = (length**2 > layer.noise_floor * size**2) & (covariance.norm(dim=1) > 1e-10 * total)
        if not alive.any():
            break
        scale = torch.where(alive, 1 / length, 0.0)[:, None]
        weights[:, index] = weight = weight * scale
        patterns[:, index] = pattern = pattern * scale

        loading, cross = (torch.stack([weight, _project_out(pattern, earlier, rotations)], dim=1) @ xy).unbind(1)
        _deflate(products, loading, cross, pattern.square().sum(1))
    return weights, weights


def _projector(features: Tensor, masks: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Make the function from each fold's weights to the length of its centred training scores t, and to X't.

    On a CPU both products are taken from a block of rows while it is in the cache.
    """
    folds = len(masks)
    rows = max(16, CACHED_VALUES // features.shape[1]) if features.device.type == "cpu" else len(features)
    padding = (0, 0, 0, -folds % 4 if folds > 1 else 0)  # BLAS kernels take four rows at a time
    blocks = list(zip(features.split(rows), pad(masks, padding).split(rows, dim=1), strict=True))
    means = masks @ features / masks.sum(1, keepdim=True)

    def project(weights: Tensor) -> tuple[Tensor, Tensor]:
        levels, weights = pad((weights * means).sum(1, keepdim=True), padding), pad(weights, padding)
        patterns, scores = torch.zeros_like(weights), []
        for block, mask in blocks:
            scores.append((weights @ block.T).sub_(levels).mul_(mask))
            patterns.addmm_(scores[-1], block)
        return torch.cat(scores, dim=1).norm(dim=1)[:folds], patterns[:folds]

    return project


def _fewest_units(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the targets into no more columns than rows, and return them with the first varying unit's axis."""
    sizes = torch.linalg.vector_norm(targets, dim=1)
    first = (sizes > 1e-12 * sizes.amax(1, keepdim=True)).int().argmax(1)
    first_unit = one_hot(first, targets.shape[2]).to(targets.dtype)
    if targets.shape[2] <= targets.shape[1]:
        return targets, first_unit
    axes, triangle = torch.linalg.qr(targets.mT)
    return triangle.mT, (first_unit[:, None] @ axes)[:, 0]


def _centred(scores: Tensor, masks: Tensor) -> Tensor:
    """Subtract each fold's training mean from (fold, stimulus) scores, and set those of other stimuli to zero."""
    return (scores - (scores * masks).sum(1, keepdim=True) / masks.sum(1, keepdim=True)) * masks


def _project_out(rows: Tensor, along: Tensor, subtracted: Tensor) -> Tensor:
    """Subtract from each fold's row its products with the rows of `along`, times the rows of `subtracted`."""
    return rows - ((rows[:, None] @ along.mT) @ subtracted)[:, 0]


def _deflate(products: Tensor, loading: Tensor, cross: Tensor, square: Tensor) -> None:
    cross = cross - 0.5 * square[:, None] * loading
    products.baddbmm_(torch.stack([loading, cross], dim=2), torch.stack([cross, loading], dim=1), alpha=-1)


def top_eigenvectors(matrices: Tensor) -> Tensor:
    """Return the leading eigenvectors of (fold, unit, unit) positive semi-definite matrices, to rounding error.

    Both methods are matrix products, which batch where eigendecompositions do not.
    """
    matrices = _normalised(matrices, (1, 2))
    return _by_squaring(matrices) if matrices.shape[1] <= SQUARE_UP_TO else _by_lanczos(matrices)


def _by_squaring(power: Tensor) -> Tensor:
    for _ in range(20):
        power = power @ power
        power = _normalised(power @ power, (1, 2))
        # With a norm of 1, the trace is 1 only when a single direction is left.
        if (power.diagonal(dim1=1, dim2=2).sum(1) < 1 + 1e-12).all():
            break
    largest = power.diagonal(dim1=1, dim2=2).argmax(1)
    return _normalised(power[torch.arange(len(power)), largest], 1)


@torch.inference_mode()  # the steps are so small that the bookkeeping for gradients would show
def _by_lanczos(matrices: Tensor) -> Tensor:
    count, size, _ = matrices.shape
    start = torch.randn(size, generator=torch.Generator().manual_seed(0), dtype=matrices.dtype)
    vectors = _normalised(start.to(matrices.device) @ matrices, 1)[:, None]
    for _ in range(50):
        basis, images = matrices.new_zeros(2, count, LANCZOS_STEPS, size)
        columns = basis.mT
        for row, image in zip(basis.split(1, dim=1), images.split(1, dim=1), strict=True):
            row.copy_(vectors)
            vectors = torch.bmm(vectors, matrices)
            image.copy_(vectors)
            for _ in range(2):
                vectors -= torch.bmm(torch.bmm(vectors, columns), basis)
            vectors /= torch.threshold_(torch.linalg.vector_norm(vectors, dim=2, keepdim=True), 1e-14, torch.inf)
        values, mixes = torch.linalg.eigh(basis @ images.mT)
        mix = mixes[:, None, :, -1]
        vectors = mix @ basis
        if ((mix @ images - values[:, -1:, None] * vectors).norm(dim=2) < 1e-9).all():
            break
    return vectors[:, 0]


def nipals_directions(matrices: Tensor, starts: Tensor, tolerance: float = 1e-6, max_steps: int = 500) -> Tensor:
    """Return the (fold, unit) directions at which scikit-learn's PLS stops, which are short of the eigenvectors.

    With M = Y'XX'Y its k-th X-weights are X'Y M^k start, at unit length, and it stops when their squared change
    is below `tolerance`. That change follows from M alone, and several steps are taken in one product.
    """
    matrices = _normalised(matrices, (1, 2))
    iterates, leap = _normalised(starts, 1)[:, None], matrices
    while iterates.shape[1] < (POWER_STEPS_AT_ONCE if matrices.shape[1] <= SQUARE_UP_TO else 1):
        iterates, leap = torch.cat([iterates, _normalised(iterates @ leap, 2)], dim=1), _normalised(leap @ leap, (1, 2))

    directions, searching = torch.zeros_like(starts), torch.arange(len(starts), device=starts.device)
    steps = torch.arange(1, iterates.shape[1] + 1, device=starts.device)
    while len(searching):
        images = iterates @ matrices
        lengths = (iterates * images).sum(2) * (images * (images @ matrices)).sum(2)
        change = 2 - 2 * images.square().sum(2) / lengths.sqrt()
        stops = ~(change >= tolerance) | (steps >= max_steps - 1)
        done = stops.any(1)
        if done.any():
            directions[searching[done]] = images[done, stops[done].int().argmax(1)]
            searching, iterates, matrices, leap = searching[~done], iterates[~done], matrices[~done], leap[~done]
        iterates, steps = _normalised(iterates @ leap, 2), steps + len(steps)
    return _normalised(directions, 1)


def _normalised(values: Tensor, dim: int | tuple[int, int]) -> Tensor:
    return values / torch.linalg.vector_norm(values, dim=dim, keepdim=True).clamp(min=1e-300)
