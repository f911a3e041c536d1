"""Ridge regression on one fold, for any penalty, from an eigendecomposition.

Both classes offer the residuals of the training stimuli, each predicted with its own group left out, and the
coefficients on the layer's basis. With R = I - H for the hat matrix H, a group's residuals are R_gg^-1 (Ry)_g.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from calcarine import Fold, Layer
from calcarine.linalg import contrast_eigh, double_centre, row_products


def group_members(fold: Fold) -> list[Tensor]:
    """For each group size, (group, member) positions among the training stimuli."""
    order = np.argsort(fold.groups, kind="stable")
    _, starts, sizes = np.unique(fold.groups[order], return_index=True, return_counts=True)
    blocks = (order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes))
    return [torch.as_tensor(block, device=fold.train.device) for block in blocks]


def _left_out(residuals: Tensor, members: list[Tensor], blocks_of: Callable[[Tensor], Tensor]) -> Tensor:
    for rows in members:
        blocks = blocks_of(rows)
        if rows.shape[1] == 1:
            residuals[rows] /= blocks
        else:
            residuals[rows] = torch.linalg.solve_ex(blocks, residuals[rows]).result
    return residuals


def _block_products(left: Tensor, right: Tensor) -> Tensor:
    """(group, member, member) from two (group, member, k) arrays."""
    return (left * right).sum(2, keepdim=True) if left.shape[1] == 1 else left @ right.mT


class OwnSpectrum:
    """Decomposes the fold's own training stimuli: features by features if the layer is narrow."""

    def __init__(self, layer: Layer, fold: Fold, dtype: torch.dtype) -> None:
        self.layer, self.fold, self.members = layer, fold, group_members(fold)
        if layer.narrow:
            features = layer.features[fold.train]
            features -= features.mean(0)
            values, axes = torch.linalg.eigh(features.T @ features)
        else:
            values, axes = contrast_eigh(double_centre(layer.gram[fold.train][:, fold.train]))
        kept = values > layer.noise_floor
        self.values, self.axes = values[kept], axes[:, kept]
        vectors = features @ (self.axes / self.values.sqrt()) if layer.narrow else self.axes
        responses = fold.centred()
        self.projected = vectors.T @ responses
        # Where the features fit the responses exactly, I - H would lose its small entries to cancellation.
        self.interpolates = len(self.values) >= len(fold.train) - 1
        self.vectors, self.responses = vectors.to(dtype), responses.to(dtype)

    def left_out_residuals(self, penalty: float) -> Tensor:
        gains = (penalty if self.interpolates else -self.values) / (self.values + penalty)
        weighted = self.vectors * gains.to(self.vectors.dtype)
        residuals = row_products(weighted, self.projected.T.to(weighted.dtype))

        def blocks_of(rows: Tensor) -> Tensor:
            blocks = _block_products(weighted[rows], self.vectors[rows])
            if self.interpolates:
                return blocks
            return blocks + torch.eye(rows.shape[1], device=rows.device).to(blocks) - 1 / len(weighted)

        return _left_out(residuals if self.interpolates else residuals.add_(self.responses), self.members, blocks_of)

    def coefficients(self, penalties: Tensor) -> Tensor:
        shrunk = self.projected / (self.values[:, None] + penalties)
        if self.layer.narrow:
            return (self.axes * self.values.sqrt()) @ shrunk
        dual = shrunk.new_zeros(self.layer.n_stimuli, shrunk.shape[1])
        return dual.index_copy_(0, self.fold.train, self.axes @ shrunk)


class SharedSpectrum:
    """Uses the one decomposition of a wide layer's whole Gram matrix.

    With A = (K + penalty)^-1 over all stimuli, the training stimuli's own inverse is the Schur complement
    A_tt - A_to A_oo^-1 A_ot, where o is every other stimulus.
    """

    def __init__(self, layer: Layer, fold: Fold, dtype: torch.dtype) -> None:
        self.fold, self.members = fold, group_members(fold)
        self.values, self.axes = layer.spectrum
        self.others = (fold.mask(self.axes) == 0).nonzero()[:, 0]
        self.projected = self.axes[fold.train].T @ fold.centred()
        self.inside, self.outside = self.axes[fold.train].to(dtype), self.axes[self.others].to(dtype)

    def left_out_residuals(self, penalty: float) -> Tensor:
        gains = ((self.values[0] + penalty) / (self.values + penalty)).to(self.inside.dtype)
        both = torch.cat([self.outside, self.projected.T.to(gains.dtype)]) * gains
        count = len(self.others)
        cross, residuals = row_products(self.inside, both).tensor_split([count], dim=1)
        corner, outer = row_products(self.outside, both).tensor_split([count], dim=1)
        solved = row_products(cross, torch.linalg.inv_ex(corner.double()).inverse.to(gains.dtype))

        def blocks_of(rows: Tensor) -> Tensor:
            own = self.inside[rows]
            return _block_products(own * gains, own) - _block_products(solved[rows], cross[rows])

        return _left_out(residuals - row_products(solved, outer.T), self.members, blocks_of)

    def coefficients(self, penalties: Tensor) -> Tensor:
        outside = self.axes[self.others]
        shrunk = self.projected / (self.values[:, None] + penalties)
        for penalty in penalties.unique():
            units = penalties == penalty
            weighted = outside / (self.values + penalty)
            shrunk[:, units] -= weighted.T @ torch.linalg.solve(weighted @ outside.T, outside @ shrunk[:, units])
        return (self.axes @ shrunk).index_fill_(0, self.others, 0)
