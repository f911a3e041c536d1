"""Default layers: block outputs across the depth of any network."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from torch import nn

MOST_BLOCKS = 8
_CONTAINERS = (nn.Sequential, nn.ModuleList)


def default_layers(network: nn.Module, shapes: Mapping[str, list[tuple[int, ...]]]) -> list[str]:
    """Up to eight evenly spaced blocks, then the pooled features that feed the head.

    `shapes` is what `Network.survey` returns.
    """
    modules = dict(network.named_modules())
    ran_once = [name for name in shapes if name in modules]
    maps = [name for name in ran_once if np.prod(shapes[name][0][1:]) > 1]
    pools = [name for name in ran_once if "pool" in type(modules[name]).__name__.lower()]
    blocks = set(_blocks(network, "", in_sequence=True))
    leaves = [name for name in ran_once if not list(modules[name].children())]

    # Plain stacks such as VGG have no blocks; their stages end in pooling.
    for candidates in (blocks, pools):
        if len(chosen := [name for name in maps if name in candidates]) >= 3:
            chosen = _spread(chosen)
            return chosen + [name for name in pools[-1:] if name not in maps]
    return _spread(leaves) or ["output"]


def _spread(names: list[str]) -> list[str]:
    picks = np.linspace(0, len(names) - 1, min(len(names), MOST_BLOCKS)).round().astype(int)
    return [names[index] for index in picks]


def _blocks(module: nn.Module, prefix: str, in_sequence: bool) -> Iterator[str]:
    for name, child in module.named_children():
        if in_sequence and _is_composite(child) and not _is_stage(child):
            yield prefix + name
        else:
            yield from _blocks(child, f"{prefix}{name}.", isinstance(child, _CONTAINERS))


def _is_composite(module: nn.Module) -> bool:
    weighted = sum(bool(list(part.parameters(recurse=False))) for part in module.modules())
    return weighted >= 2 and not isinstance(module, _CONTAINERS)


def _is_stage(module: nn.Module) -> bool:
    """Whether the module holds a run of blocks of one class."""
    runs = (
        Counter(type(child) for child in part.children() if _is_composite(child))
        for part in module.modules()
        if isinstance(part, _CONTAINERS)
    )
    return any(count >= 2 for run in runs for count in run.values())
