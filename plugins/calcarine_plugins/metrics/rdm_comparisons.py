"""Compare two RDMs when the stimuli carry weights. A pair weighs the product of its two stimuli's weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from calcarine.linalg import empty_matrix
from calcarine.threads import side_by_side, thread_count

Comparison = Literal["spearman", "pearson", "cosine"]

DRAWS_AT_ONCE = 32  # in float32, they fill two lines of the CPU's cache
CACHED_RANKS = 2**17  # of pairs under draws, in one slice
HELD_RANKS = 2**24  # likewise, of all pairs
TIE_COPIES = 8  # a run of equal values is ranked whole, with so many arrays of its size
# With more pairs than this, about 2,900 stimuli, resamples move the ranks to first order and do not rank anew.
MAX_RERANKED_PAIRS = 2**22


def common_scale(rdm: Tensor, comparison: Comparison, pairs: Tensor | None = None) -> Tensor:
    """Remove from an RDM what the comparison ignores, so that pairs from several layers can be mixed.

    That is ranks from 0 to 1 for Spearman, z-scores for Pearson, and a mean square of 1 for the cosine.
    Pairs outside the mask `pairs` are 0.
    """
    index = _upper_pairs(torch.ones_like(rdm, dtype=torch.bool) if pairs is None else pairs)
    values = _on_common_scale(rdm.take(index), comparison)
    scaled = rdm.new_zeros(rdm.shape).put_(index, values)
    del index, values
    return scaled + scaled.T


def _on_common_scale(values: Tensor, comparison: Comparison) -> Tensor:
    if comparison == "spearman":
        ranking = _Ranking(values)
        ranks = ranking.centred_ranks(values.fill_(1))
        return values.put_(ranking.order, ranks.div_(len(values)).add_(0.5))
    if values.min() == values.max():
        return values.zero_()  # a dead layer, which would have a high cosine with any RDM
    values = values - values.mean() if comparison == "pearson" else values
    return values / values.square().mean().sqrt()


def _upper_pairs(mask: Tensor) -> Tensor:
    """Return the positions, in the flattened matrix, of the pairs above the diagonal where the mask is set."""
    return mask.triu(1).flatten().nonzero()[:, 0]


def compare_rdms(
    predicted: Tensor, observed: Tensor, weights: Tensor, comparison: Comparison, quick: bool = False
) -> Tensor:
    """Return the (draw,) agreement of two (stimulus, stimulus) matrices under (draw, stimulus) weights."""
    if comparison == "spearman":
        return weighted_spearman(predicted, observed, weights, quick)
    return _weighted_cosine(predicted, observed, weights, centred=comparison == "pearson")


def weighted_spearman(predicted: Tensor, observed: Tensor, weights: Tensor, quick: bool = False) -> Tensor:
    """Return Spearman's correlation of two (stimulus, stimulus) matrices under each row of (draw, stimulus) weights.

    It is over the pairs above the diagonal that both matrices have. A constant prediction gives 0.
    With `quick`, resamples move the ranks to first order however few the pairs are.
    """
    counted = (weights > 0).any(0)
    index = _upper_pairs(predicted.isfinite() & observed.isfinite() & counted & counted[:, None])
    if not len(index):
        return weights.new_full((len(weights),), torch.nan)
    model = _Ranking(predicted.take(index))
    index, model.order = index.index_select(0, model.order), index[:0]  # now the pairs are in the model's order
    brain = _Ranking(observed.take(index))
    if (quick or len(index) > MAX_RERANKED_PAIRS) and len(weights) > 2 and (weights[:, counted] > 0).all():
        return _linearised_spearman(model, brain, index, weights)
    return _reranked_spearman(model, brain, index, weights)


def _reranked_spearman(model: "_Ranking", brain: "_Ranking", index: Tensor, weights: Tensor) -> Tensor:
    """Rank the pairs anew under each row of `weights`. `index` places the pairs, in the model's order, in the matrix.

    A pair's values under several draws lie side by side, so that one look-up in memory fetches them all.
    """
    n, n_pairs, weights = weights.shape[1], len(index), weights.float()
    totals = _sums_over_pairs(weights, index, weights.new_ones(n_pairs)).double()
    in_model_order = [(index // n).int(), index.remainder_(n).int()]
    in_brain_order = [stimuli.index_select(0, brain.order) for stimuli in in_model_order]
    held = n_pairs + TIE_COPIES * max(model.longest_tie, brain.longest_tie)
    most = max(1, min(max(DRAWS_AT_ONCE, CACHED_RANKS // n_pairs), HELD_RANKS // held))
    n_draws = min(2 ** (most.bit_length() - 1), len(weights))

    def correlate(draws: slice) -> Tensor:
        by_stimulus, total = weights[draws].T.contiguous(), totals[draws]
        model_ranks = empty_matrix(n_pairs, len(total), weights.dtype, weights.device)
        x_spread, y_spread, covariance = total.new_zeros(3, len(total))
        # The first draw is the score itself, whose rounding must not depend on how many follow it.
        add_up = partial(torch.sum, dim=0, dtype=torch.float32 if draws.start else torch.float64)
        for pairs, pair_weights, x in model.weighted_ranks(in_model_order, by_stimulus, total):
            model_ranks[pairs] = x
            x_spread += add_up(pair_weights.mul_(x).mul_(x))
        for pairs, pair_weights, y in brain.weighted_ranks(in_brain_order, by_stimulus, total):
            weighted = pair_weights.mul_(y)
            y_spread += add_up(y.mul_(weighted))
            covariance += add_up(model_ranks.index_select(0, brain.order[pairs]).mul_(weighted))
        rounding = 1e-12 * total**3
        r = (covariance / (x_spread * y_spread).sqrt()).where(x_spread > rounding, 0.0)
        return r.where(y_spread > rounding, torch.nan)

    batches = [slice(first, first + n_draws) for first in range(0, len(weights), n_draws)]
    n_tasks = len(batches) if n_pairs * n_draws > CACHED_RANKS else 1
    with side_by_side(thread_count(index.device, n_tasks, 4 * held * n_draws, 8 * HELD_RANKS)) as map_batches:
        return torch.cat(list(map_batches(correlate, batches)))


def _sums_over_pairs(weights: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """Return the (draw,) weighted sums of the `values` of the pairs that `index` places in the matrix."""
    matrix = values.new_zeros(weights.shape[1], weights.shape[1]).put_(index, values)
    return ((weights.to(values.dtype) @ matrix) * weights).sum(1)


def _linearised_spearman(model: "_Ranking", brain: "_Ranking", index: Tensor, weights: Tensor) -> Tensor:
    """Return the correlation under equal weights, plus its first-order change under each row of `weights`.

    That change is the weighted mean of each pair's influence, which includes how the pair moves the others' ranks.
    So one matrix product serves all the draws. `index` places the pairs, in the model's order, in the matrix.
    """

    def model_ranks(values: Tensor) -> Tensor:
        return model.centred_ranks(values).div_(len(index))

    def brain_ranks(values: Tensor) -> Tensor:
        ranks = brain.centred_ranks(values.index_select(0, brain.order)).div_(len(index))
        return torch.empty_like(ranks).put_(brain.order, ranks)

    x, y = (ranks(index.new_ones(len(index), dtype=torch.float32)) for ranks in (model_ranks, brain_ranks))
    x_spread, y_spread = float(x.square().mean()) ** 0.5, float(y.square().mean()) ** 0.5
    if not x_spread * y_spread:
        return weights.new_full((len(weights),), 0.0 if y_spread else torch.nan)
    r = float((x.div_(x_spread) * y.div_(y_spread)).mean())
    influence = (x * y).addcmul_(x, x, value=-r / 2).addcmul_(y, y, value=-r / 2)
    influence.sub_(model_ranks(y.sub(x, alpha=r)), alpha=1 / x_spread)
    influence.sub_(brain_ranks(x.sub_(y, alpha=r)), alpha=1 / y_spread)
    del x, y
    moved = _sums_over_pairs(weights, index, influence.sub_(influence.mean()))
    return r + moved / _sums_over_pairs(weights, index, influence.fill_(1))


def _weighted_cosine(predicted: Tensor, observed: Tensor, weights: Tensor, centred: bool) -> Tensor:
    """Return Σwxy / sqrt(Σwx² Σwy²) for each draw, over the pairs that both have. With `centred` it is Pearson's r.

    A prediction of zeros gives 0, and with `centred` so does any constant one.
    """
    present, weights = (predicted.isfinite() & observed.isfinite()).triu(1), weights.double()

    def total(values: Tensor) -> Tensor:
        return ((weights @ values) * weights).sum(1)

    x, y = predicted.where(present, 0.0), observed.where(present, 0.0)
    for values in (x, y) if centred else ():
        values.sub_(values.sum() / present.count_nonzero()).masked_fill_(~present, 0)
    x_squares, y_squares, products = total(x * x), total(y * y), total(x * y)
    x_floor, y_floor = 1e-12 * x_squares, 1e-12 * y_squares
    if centred:
        count, x_sum, y_sum = total(present.double()), total(x), total(y)
        x_squares, y_squares = x_squares - x_sum**2 / count, y_squares - y_sum**2 / count
        products = products - x_sum * y_sum / count
    cosine = torch.where(x_squares > x_floor, products / (x_squares * y_squares).sqrt(), 0.0)
    return torch.where(y_squares > y_floor, cosine, torch.nan)


def _running_sums(weights: Tensor) -> Tensor:
    """Return the cumulative sums of (value,) weights, or of (value, draw) ones in float32."""
    if not weights.is_cpu:  # along any but the last axis, a GPU adds one by one, and in float32 the sums drift
        return weights.movedim(0, -1).contiguous().cumsum(-1).movedim(-1, 0)
    if weights.ndim == 1 or weights.shape[1] % 2:
        return weights.cumsum(0)
    # Each addition waits for the last, and one of complex numbers takes two draws in that time.
    return weights.view(torch.complex64).cumsum(0).view(torch.float32)


class _Ranking:
    """The order of some values, from which their ranks under any weights follow without sorting again."""

    def __init__(self, values: Tensor) -> None:
        on_cpu = values.device.type == "cpu"  # where numpy sorts several times faster
        self.order = torch.from_numpy(values.numpy().argsort()) if on_cpu else values.argsort()
        ordered = values.index_select(0, self.order)
        equal = pad(ordered[1:] == ordered[:-1], (1, 1))
        as_previous, as_next = equal[:-1], equal[1:]
        # The positions that are in a run of equal values, and the first and last position of each one's run.
        self.tied = (as_previous | as_next).nonzero()[:, 0]
        starts, ends = (as_next & ~as_previous).nonzero()[:, 0], (as_previous & ~as_next).nonzero()[:, 0]
        self.first, self.last = (edges.repeat_interleave(ends - starts + 1) for edges in (starts, ends))
        self.longest_tie = int((ends - starts).max()) + 1 if len(starts) else 0

    def centred_ranks(self, weights: Tensor) -> Tensor:
        """Return mid-ranks less their mean, for (value,) weights. Both are in sorted order."""
        ranks, total = self._mid_ranks(weights, 0, slice(None))
        return ranks.sub_(total / 2)

    def weighted_ranks(
        self, stimuli: Sequence[Tensor], weights: Tensor, total: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield slices of the sorted pairs that fit in the CPU's cache, with their weights and centred mid-ranks.

        Those are (pair, draw), from each pair's two `stimuli`, (stimulus, draw) weights and their total over pairs.
        """
        n_pairs, below = len(stimuli[0]), -total / 2
        edges = np.arange(0, n_pairs, max(1, CACHED_RANKS // len(total)) if weights.is_cpu else n_pairs)
        tied, first = (positions.cpu().numpy() for positions in (self.tied, self.first))
        # A slice that would begin within a run of equal values begins with that run.
        for index, (edge, place) in enumerate(zip(edges, tied.searchsorted(edges), strict=True)):
            edges[index] = min(edge, first[place]) if place < len(tied) else edge
        for start, stop in pairwise([*np.unique(edges).tolist(), n_pairs]):
            one, other = (weights.index_select(0, members[start:stop]) for members in stimuli)
            ranks, weight = self._mid_ranks(one.mul_(other), start, slice(*tied.searchsorted([start, stop])))
            yield slice(start, stop), one, ranks.add_(below.float())
            below += weight

    def _mid_ranks(self, weights: Tensor, start: int, ties: slice) -> tuple[Tensor, Tensor]:
        """The mid-ranks among the values from `start` on, which hold these `ties`, and the sum of their weights."""
        upper = _running_sums(weights)
        ranks = torch.add(upper, weights, alpha=-0.5)
        if len(tied := self.tied[ties]):
            first, last = self.first[ties] - start, self.last[ties] - start
            lower = upper.index_select(0, first).sub_(weights.index_select(0, first))
            ranks.index_copy_(0, tied - start, lower.add_(upper.index_select(0, last)).div_(2))
        return ranks, upper[-1]
