"""A copy of a network with its batch norms folded into their convolutions, which saves a sixth of a ResNet's pass."""

import copy
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

# Only code that is known to keep no state, and to hold no reference to itself, is safe to run as a copy.
_LIBRARIES = {"torch", "timm", "torchvision"}


def can_fold(network: nn.Module) -> bool:
    modules = list(network.modules())
    return any(type(module) is nn.BatchNorm2d for module in modules) and all(
        type(module).__module__.partition(".")[0] in _LIBRARIES
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in modules
    )


def folded(network: nn.Module, batch: Tensor, recorded: Collection[nn.Module]) -> nn.Module:
    """The network must be in evaluation mode. The caller must check the copy: another step may read a convolution."""
    memo: dict[int, object] = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    for convolution, norm in _pairs(network, batch):
        # A recorded container may end in the convolution, and so hand on its output.
        if not any(convolution in module.modules() and norm not in module.modules() for module in recorded):
            memo[id(convolution)], memo[id(norm)] = nn.utils.fuse_conv_bn_eval(convolution, norm), nn.Identity()
    return copy.deepcopy(network, memo)


def _pairs(network: nn.Module, batch: Tensor) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Each convolution whose output goes straight into a batch norm, where both run once."""
    calls: list[tuple[nn.Module, Tensor]] = []

    def note(is_norm: bool, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((module, inputs[0] if is_norm else output))

    with ExitStack() as hooks, torch.no_grad():
        for module in network.modules():
            if type(module) in (nn.Conv2d, nn.BatchNorm2d):
                hooks.callback(module.register_forward_hook(partial(note, type(module) is nn.BatchNorm2d)).remove)
        network(batch)
    ran = [module for module, _ in calls]
    return [
        (first, second)
        for (first, made), (second, taken) in pairwise(calls)
        if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d) and made is taken
        if ran.count(first) == ran.count(second) == 1 and second.running_var is not None
    ]
