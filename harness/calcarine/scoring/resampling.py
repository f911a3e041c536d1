"""One set of resamples of a dataset's stimuli, shared by every model so that differences are paired.

A draw raises the weight of a random half of the groups and lowers that of the rest; its mirror does the
opposite. Half the difference between the two is the statistic's first-order response to the stimuli, and what
they share is its second-order response. No stimulus is ever duplicated, so none is paired with itself.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from calcarine.results.uncertainty import Estimate
from calcarine.scoring.splits import Design

N_DRAWS = 150
# Below 1, so that no small fold is left without stimuli.
STEP = 0.8


class Resamples:
    def __init__(self, design: Design, device: torch.device) -> None:
        signs = np.random.RandomState(0).choice([-1.0, 1.0], (N_DRAWS, design.groups.max() + 1))
        self.signs = torch.as_tensor(signs[:, design.groups], device=device)
        tested = design.rows if design.own_split is None else design.rows[design.own_split[design.rows] != "train"]
        sizes = np.unique(design.groups[tested], return_counts=True)[1]
        self.n_groups = max(float(sizes.sum() ** 2 / (sizes**2).sum()), 2)

    def weights(self, draws: slice | Tensor = slice(None)) -> Tensor:
        """(2 x draw, stimulus): the draws, then their mirrors."""
        return 1 + STEP * torch.cat([self.signs[draws], -self.signs[draws]])

    def batches(self, values_per_draw: int) -> Sequence[Tensor]:
        return torch.arange(N_DRAWS).split(max(1, 2**21 // values_per_draw))

    def estimate(self, values: Tensor, resampled: Tensor, pairwise: bool) -> Estimate:
        """From (subject,) values and their (2, draw, subject) values under the draws and their mirrors."""
        drawn, mirrored = (resampled.double() - values).nan_to_num().cpu().numpy()
        draws = (drawn - mirrored) / (2 * STEP) * np.sqrt(self.n_groups / (self.n_groups - 1))
        shared = (drawn + mirrored) / (2 * STEP**2)
        excess = shared - shared.mean(0) if pairwise else np.zeros_like(shared)
        return Estimate(values.cpu().numpy(), draws, excess, 1 / (1 / (self.n_groups - 1) + 1 / N_DRAWS))
