"""Ridge regression and its limit, least squares. Both rate a layer by leaving out one training group at a time.

With R = I - H for the hat matrix H, the residuals of a group g that is left out are R_gg^-1 (Ry)_g. So a "smoother",
which holds one eigendecomposition, gives them for any penalty without refitting.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from calcarine import Fold, Layer, LinearMap, LinearMetric
from calcarine.linalg import (
    add_lower_products,
    contrast_eigh,
    double_centre,
    eigh,
    row_products,
    solve_each,
    symmetric_products,
)
from calcarine.stats import weighted_correlation

# In units of the Gram matrix's mean eigenvalue, so that the scale of the features does not matter.
RELATIVE_PENALTIES = [10 ** (exponent / 2) for exponent in range(-8, 7)]
# Tested responses cancel only to rounding. If they dwarf a unit's training ones, as a lone spike does, they would
# sway the choice of penalty and layer. So a fold shares work only while all squares are within this times its own.
MAX_POOLED_SQUARES = 100
BATCH_VALUES = 2**19  # on a small problem, penalties are tried together until their matrices are this large


@dataclass(frozen=True)
class Ridge(LinearMetric):
    """Ridge regression (Hoerl & Kennard 1970), which minimises |y - Xw|² + penalty |w|² with a free intercept.

    Each unit takes the penalty with the least squared error on left-out groups of its training stimuli.

    Args:
        penalties: The penalties to try. By default, 1e-4 to 1e3 times the Gram matrix's mean eigenvalue.
    """

    penalties: Annotated[list[PositiveFloat], Field(min_length=1)] | None = None

    rates_layers = rates_units = True
    independent_units = thread_safe = True

    def fit(self, layer: Layer, folds: Sequence[Fold]) -> Iterator[LinearMap]:
        grid = self.penalties or [share * _mean_eigenvalue(layer) for share in RELATIVE_PENALTIES]
        # float32 is enough to compare the grid's penalties. The fit itself is always in float64.
        dtype = torch.float64 if self.penalties else torch.float32
        penalties = layer.basis.new_tensor(grid)
        batches = penalties.split(max(1, BATCH_VALUES // (layer.n_stimuli * (layer.n_stimuli + folds[0].n_units))))
        for smoother in _smoothers(layer, folds, dtype, shared=True):
            # For each batch and then each fold, the (penalty, unit) squared errors.
            by_batch = [[left.square_().sum(1) for left in smoother.left_out_residuals(batch)] for batch in batches]
            for fold, *errors in zip(smoother.folds, *by_batch, strict=True):
                least, best = torch.cat(errors).double().nan_to_num(torch.inf).min(0)
                total = fold.centred().square_().sum(0)
                explained = torch.where(total > 0, 1 - least / total, 0.0)
                coefficients = smoother.coefficients(fold, penalties[best])
                yield LinearMap.through_the_mean(layer, fold, coefficients, explained)


@dataclass(frozen=True)
class OLS(LinearMetric):
    """Ordinary least squares. Where features outnumber the stimuli, it takes the solution of minimum norm."""

    rates_layers = rates_units = True
    independent_units = thread_safe = True

    def fit(self, layer: Layer, folds: Sequence[Fold]) -> Iterator[LinearMap]:
        full_rank = not layer.narrow and bool(layer.spectrum[0][0] > layer.noise_floor)
        for smoother in _smoothers(layer, folds, torch.float64, shared=full_rank):
            # Left-out residuals are 0 / 0 for an exact fit; a vanishing penalty gives their limit.
            by_fold = smoother.left_out_residuals(layer.basis.new_tensor([1e-9 * _mean_eigenvalue(layer)]))
            for fold, by_penalty in zip(smoother.folds, by_fold, strict=True):
                responses = fold.centred()
                left_out = responses - by_penalty[0]
                correlations = weighted_correlation(left_out, responses, responses.new_ones(1, len(responses)))
                coefficients = smoother.coefficients(fold, responses.new_zeros(fold.n_units))
                yield LinearMap.through_the_mean(layer, fold, coefficients, correlations[0].nan_to_num())


def _mean_eigenvalue(layer: Layer) -> float:
    return layer.variance or 1.0


class FoldSmoother:
    """Ridge on one fold, from a decomposition of its training stimuli: features by features if the layer is narrow."""

    # These come from `take`.
    folds: list[Fold]
    responses: Tensor
    projected: Tensor
    by_unit: Tensor  # `projected`, as the products for each penalty take it

    def __init__(self, layer: Layer, fold: Fold, dtype: torch.dtype) -> None:
        self.layer, self.train = layer, fold.train
        if layer.narrow:
            features = layer.features.index_select(0, fold.train)
            features -= features.mean(0)
            covariance = features.new_zeros(layer.n_features, layer.n_features)
            add_lower_products(covariance, features.T)
            values, axes = eigh(covariance)
        else:
            rows = fold.train
            values, axes = contrast_eigh(double_centre(layer.gram.index_select(0, rows).index_select(1, rows)))
        kept = values > layer.noise_floor
        self.values, self.axes = values[kept], axes[:, kept]
        if layer.narrow:
            self.features, self.whitening = features, (self.axes / self.values.sqrt()).T
            self.vectors = row_products(features.to(dtype), self.whitening.to(dtype))
        else:
            self.vectors = self.axes.to(dtype)
        # Where the features fit the responses exactly, I - H would lose its small entries to cancellation.
        self.interpolates = len(self.values) >= len(fold.train) - 1
        self.squares, self.groups = self.vectors.square(), _GroupBlocks(fold, self.vectors, np.arange(len(fold.train)))

    def take(self, fold: Fold) -> Self:
        """Return a copy that smooths the responses of a fold with the same training stimuli.

        The fold may remember this smoother. If each held the other, both would wait for the garbage collector.
        """
        taken, responses, narrow = copy(self), fold.centred(), self.layer.narrow
        taken.folds, taken.responses = [fold], responses.to(self.vectors.dtype)
        taken.projected = self.whitening @ (self.features.T @ responses) if narrow else self.axes.T @ responses
        taken.by_unit = taken.projected.T.to(self.vectors.dtype).contiguous()
        return taken

    def left_out_residuals(self, penalties: Tensor) -> Iterator[Tensor]:
        """Yield each fold's (penalty, training stimulus, unit) residuals, each of a fit without that one's group."""
        vectors, penalties = self.vectors, penalties[:, None]
        gains = ((penalties if self.interpolates else -self.values) / (self.values + penalties)).to(vectors.dtype)
        residuals = row_products(vectors, self.by_unit * gains[:, None])
        diagonal = gains @ self.squares.T
        if self.interpolates:
            yield self.groups.left_out(residuals, gains, diagonal, vectors[:, :0], vectors[:, :0])
        else:
            intercept = gains.new_full((len(vectors), 1), len(vectors) ** -0.5)
            residuals += self.responses
            yield self.groups.left_out(residuals, gains, diagonal, intercept, intercept, identity=1)

    def coefficients(self, fold: Fold, penalties: Tensor) -> Tensor:
        """Return a fold's (basis, unit) coefficients on `layer.basis`, for (unit,) penalties."""
        shrunk = self.projected / (self.values[:, None] + penalties)
        if self.layer.narrow:
            return (self.axes * self.values.sqrt()) @ shrunk
        dual = shrunk.new_zeros(self.layer.n_stimuli, shrunk.shape[1])
        return dual.index_copy_(0, self.train, self.axes @ shrunk)


class SchurSmoother:
    """The same for several folds, from the decomposition of the layer's whole Gram matrix.

    With A = (K + penalty)^-1 over all stimuli, the inverse for a fold's training stimuli t is the Schur complement
    A_tt - A_to A_oo^-1 A_ot, where o is every other stimulus. So Ry = (Ay)_t - A_to A_oo^-1 (Ay)_o, in which a
    constant and the responses y_o cancel. The folds can thus share A and Ay. `responses` are that y, as
    (stimulus, unit).
    """

    def __init__(self, layer: Layer, folds: Sequence[Fold], responses: Tensor, dtype: torch.dtype) -> None:
        self.layer, self.folds = layer, folds
        self.values, self.axes = layer.spectrum
        self.vectors = self.axes.to(dtype).contiguous()
        self.squares = self.vectors.square()
        self.others = {fold: (fold.mask(self.axes) == 0).nonzero()[:, 0] for fold in folds}
        self.groups = [_GroupBlocks(fold, self.vectors, fold.train.cpu().numpy()) for fold in folds]
        self.projected = row_products(responses.T, self.axes.T).to(dtype)

    def left_out_residuals(self, penalties: Tensor) -> Iterator[Tensor]:
        vectors, penalties = self.vectors, penalties[:, None]
        gains = ((self.values[0] + penalties) / (self.values + penalties)).to(vectors.dtype)
        smoothed = row_products(vectors, self.projected * gains[:, None])
        diagonal = gains @ self.squares.T
        # A is symmetric, so all of it costs what half its columns do.
        needs_most = 2 * sum(map(len, self.others.values())) > len(vectors)
        inverse = symmetric_products(vectors * gains[:, None].sqrt()) if needs_most else None
        for fold, groups in zip(self.folds, self.groups, strict=True):
            others = self.others[fold]
            if inverse is None:
                cross = row_products(vectors, vectors[others] * gains[:, None])
            else:
                cross = inverse.index_select(1, others).mT.contiguous()
            corner = cross.index_select(1, others).double()
            identity = torch.diag_embed(torch.ones_like(corner.diagonal(dim1=1, dim2=2)))
            solved = row_products(cross, solve_each(corner, identity).to(gains.dtype))
            residuals = smoothed - row_products(solved, smoothed.index_select(1, others).mT)
            yield groups.left_out(residuals, gains, diagonal, solved, cross).index_select(1, fold.train)

    def coefficients(self, fold: Fold, penalties: Tensor) -> Tensor:
        others = self.others[fold]
        # The fit takes the fold's own responses alone, so that not even rounding carries a tested one into it.
        projected = row_products(fold.padded().T, self.axes.T)
        outside, shrunk = self.axes[others], projected.div_(self.values + penalties[:, None])
        for penalty in penalties.unique():
            units = penalties == penalty
            scale = (self.values + penalty).rsqrt()
            weighted = outside * scale
            solved = torch.linalg.solve(row_products(weighted, weighted), row_products(outside, shrunk[units]))
            shrunk[units] -= row_products(solved.T, weighted.T) * scale
        dual = row_products(self.axes, shrunk).index_fill_(0, others, 0)
        return self.layer.features.T @ dual if self.layer.narrow else dual


def _smoothers(
    layer: Layer, folds: Sequence[Fold], dtype: torch.dtype, shared: bool
) -> Iterator[FoldSmoother | SchurSmoother]:
    """Smoothers for the folds, in order. With `shared`, they may use the decomposition of the whole layer."""

    def suits_schur(fold: Fold) -> bool:
        # It is the cheaper only while most stimuli train and the layer is not much narrower.
        return shared and 2 * min(len(fold.train), layer.n_features) > layer.n_stimuli

    for by_schur, alike in groupby(folds, suits_schur):
        if by_schur:
            yield from _schur_smoothers(layer, list(alike), dtype)
        else:
            for fold in alike:
                yield fold.remember(f"smoother in {dtype}", partial(FoldSmoother, layer, fold, dtype)).take(fold)


def _schur_smoothers(layer: Layer, folds: Sequence[Fold], dtype: torch.dtype) -> Iterator[SchurSmoother]:
    """One for each run of folds that can share their responses, and one for each other fold."""
    pooled = folds[0].mean.repeat(layer.n_stimuli, 1)
    for fold in folds:
        pooled[fold.train] = fold.responses

    def can_share(fold: Fold) -> bool:
        own, shared = fold.centred(), pooled - fold.mean
        squares = own.square().sum(0)
        # Folds disagree where each fills a missing response with its own mean.
        agrees = (shared[fold.train] - own).square().sum(0) <= 1e-20 * squares
        return bool((agrees & (shared.square().sum(0) <= MAX_POOLED_SQUARES * squares)).all())

    for shares, alike in groupby(folds, lambda fold: len(folds) > 1 and can_share(fold)):
        if shares:
            yield SchurSmoother(layer, list(alike), pooled - pooled.mean(0), dtype)
        else:
            yield from (SchurSmoother(layer, [fold], fold.padded(), dtype) for fold in alike)


class _GroupBlocks:
    """The groups of a fold's training stimuli, and the diagonal blocks of V diag(gains) V' that they pick out.

    `rows` are the training stimuli's places in V.
    """

    def __init__(self, fold: Fold, vectors: Tensor, rows: np.ndarray) -> None:
        order = np.argsort(fold.groups, kind="stable")
        _, starts, sizes = np.unique(fold.groups[order], return_index=True, return_counts=True)
        # For each size above one, the (group, member) rows.
        members = (rows[order[starts[sizes == size, None] + np.arange(size)]] for size in np.unique(sizes[sizes > 1]))
        self.members = [torch.as_tensor(member, device=vectors.device) for member in members]
        self.vectors = vectors

    def left_out(
        self, residuals: Tensor, gains: Tensor, diagonal: Tensor, left: Tensor, right: Tensor, identity: float = 0
    ) -> Tensor:
        """Turn the residuals Ry into left-out ones, in place, for R = identity + V diag(gains) V' - left right'.

        Each has a first axis of penalties, which `left` and `right` may lack. `diagonal` is that of the middle term.
        """
        divisors = identity + diagonal - (left * right).sum(-1)
        for rows in self.members:
            vectors = self.vectors[rows]
            blocks = (vectors * gains[:, None, None]) @ vectors.mT - left[..., rows, :] @ right[..., rows, :].mT
            blocks.diagonal(dim1=-2, dim2=-1).add_(identity)
            residuals[:, rows], divisors[:, rows] = solve_each(blocks, residuals[:, rows]), 1
        return residuals.div_(divisors[..., None])
