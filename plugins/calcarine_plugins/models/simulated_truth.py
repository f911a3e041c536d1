"""The ground truth of simulated-v1, as a model."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from calcarine import Model, Squash
from calcarine_plugins.datasets.simulated import N_CELLS, N_NEURONS, SIZE, complex_cell_filters, neuron_weights


class ComplexCells(nn.Module):
    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filters", torch.tensor(complex_cell_filters(), dtype=torch.float32))

    def forward(self, images: Tensor) -> Tensor:
        return torch.einsum("nhw,cphw->ncp", images.mean(1), self.filters).norm(dim=2)


def load() -> Model:
    weights = torch.tensor(neuron_weights(), dtype=torch.float32)
    neurons = nn.Linear(N_CELLS, N_NEURONS, bias=False)
    neurons.weight.data = weights.T.contiguous()
    module = nn.Sequential(OrderedDict(complex_cells=ComplexCells(), neurons=neurons))
    return Model(
        module,
        layers=["complex_cells", "neurons"],
        preprocess=Squash(SIZE),
        training="none",
        objective="simulated ground truth",
    )
