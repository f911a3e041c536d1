"""Ridge regression on one fold, for any penalty, from an eigendecomposition.

Both classes offer the residuals of the training stimuli, each predicted with its own group left out, and the
coefficients on the layer's basis. With R = I - H for the hat matrix H, a group's residuals are R_gg^-1 (Ry)_g.
"""

import numpy as np
import torch
from torch import Tensor

from calcarine import Fold, Layer
from calcarine.linalg import add_lower_products, contrast_eigh, double_centre, row_products


class Groups:
    """The groups of a fold's training stimuli, and the diagonal blocks of V diag(gains) V' that they pick out."""

    def __init__(self, fold: Fold, vectors: Tensor) -> None:
        order = np.argsort(fold.groups, kind="stable")
        _, starts, sizes = np.unique(fold.groups[order], return_index=True, return_counts=True)
        # For each size above one, (group, member) positions among the training stimuli.
        members = (order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes[sizes > 1]))
        self.members = [torch.as_tensor(rows, device=vectors.device) for rows in members]
        self.vectors, self.squares = vectors, vectors.square()

    def left_out(self, residuals: Tensor, gains: Tensor, left: Tensor, right: Tensor, identity: float = 0) -> Tensor:
        """From Ry, for R = identity + V diag(gains) V' - left right'."""
        solved = residuals / (identity + self.squares @ gains - (left * right).sum(1))[:, None]
        for rows in self.members:
            blocks = (self.vectors[rows] * gains) @ self.vectors[rows].mT - left[rows] @ right[rows].mT
            blocks.diagonal(dim1=1, dim2=2).add_(identity)
            solved[rows] = torch.linalg.solve_ex(blocks, residuals[rows]).result
        return solved


class OwnSpectrum:
    """Decomposes the fold's own training stimuli: features by features if the layer is narrow."""

    def __init__(self, layer: Layer, fold: Fold, dtype: torch.dtype) -> None:
        self.layer, self.fold = layer, fold
        if layer.narrow:
            features = layer.features[fold.train]
            features -= features.mean(0)
            covariance = features.new_zeros(layer.n_features, layer.n_features)
            add_lower_products(covariance, features.T)
            values, axes = torch.linalg.eigh(covariance)  # reads the lower triangle only
        else:
            values, axes = contrast_eigh(double_centre(layer.gram[fold.train][:, fold.train]))
        kept = values > layer.noise_floor
        self.values, self.axes = values[kept], axes[:, kept]
        responses = fold.centred()
        if layer.narrow:
            whitening = (self.axes / self.values.sqrt()).T
            self.projected = whitening @ (features.T @ responses)
            vectors = row_products(features.to(dtype), whitening.to(dtype))
        else:
            self.projected, vectors = self.axes.T @ responses, self.axes
        # Where the features fit the responses exactly, I - H would lose its small entries to cancellation.
        self.interpolates = len(self.values) >= len(fold.train) - 1
        self.vectors, self.responses = vectors.to(dtype), responses.to(dtype)
        self.groups = Groups(fold, self.vectors)

    def left_out_residuals(self, penalty: float) -> Tensor:
        gains = ((penalty if self.interpolates else -self.values) / (self.values + penalty)).to(self.vectors.dtype)
        residuals = row_products(self.vectors, self.projected.T.to(gains.dtype) * gains)
        if self.interpolates:
            return self.groups.left_out(residuals, gains, self.vectors[:, :0], self.vectors[:, :0])
        intercept = gains.new_full((len(residuals), 1), len(residuals) ** -0.5)
        return self.groups.left_out(residuals.add_(self.responses), gains, intercept, intercept, identity=1)

    def coefficients(self, penalties: Tensor) -> Tensor:
        shrunk = self.projected / (self.values[:, None] + penalties)
        if self.layer.narrow:
            return (self.axes * self.values.sqrt()) @ shrunk
        dual = shrunk.new_zeros(self.layer.n_stimuli, shrunk.shape[1])
        return dual.index_copy_(0, self.fold.train, self.axes @ shrunk)


class SharedSpectrum:
    """Uses the one decomposition of a layer's whole Gram matrix.

    With A = (K + penalty)^-1 over all stimuli, the training stimuli's own inverse is the Schur complement
    A_tt - A_to A_oo^-1 A_ot, where o is every other stimulus.
    """

    def __init__(self, layer: Layer, fold: Fold, dtype: torch.dtype) -> None:
        self.layer = layer
        self.values, self.axes = layer.spectrum
        self.others = (fold.mask(self.axes) == 0).nonzero()[:, 0]
        self.projected = self.axes[fold.train].T @ fold.centred()
        self.inside, self.outside = self.axes[fold.train].to(dtype), self.axes[self.others].to(dtype)
        self.groups = Groups(fold, self.inside)

    def left_out_residuals(self, penalty: float) -> Tensor:
        gains = ((self.values[0] + penalty) / (self.values + penalty)).to(self.inside.dtype)
        both = torch.cat([self.outside, self.projected.T.to(gains.dtype)]) * gains
        count = len(self.others)
        cross, residuals = row_products(self.inside, both).tensor_split([count], dim=1)
        corner, outer = row_products(self.outside, both).tensor_split([count], dim=1)
        solved = row_products(cross, torch.linalg.inv_ex(corner.double()).inverse.to(gains.dtype))
        return self.groups.left_out(residuals - row_products(solved, outer.T), gains, solved, cross)

    def coefficients(self, penalties: Tensor) -> Tensor:
        outside = self.axes[self.others]
        shrunk = self.projected / (self.values[:, None] + penalties)
        for penalty in penalties.unique():
            units = penalties == penalty
            weighted = outside / (self.values + penalty)
            shrunk[:, units] -= weighted.T @ torch.linalg.solve(weighted @ outside.T, outside @ shrunk[:, units])
        dual = (self.axes @ shrunk).index_fill_(0, self.others, 0)
        return self.layer.features.T @ dual if self.layer.narrow else dual
