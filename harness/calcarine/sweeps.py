"""One registry entry that stands for many: a list of seeds, say, or a pattern of checkpoints."""

import glob
import math
from itertools import product, takewhile
from pathlib import Path
from typing import Any

from calcarine.errors import UsageError
from calcarine.names import natural_key

MAX_VARIANTS = 10_000


def sweep_variants(sweep: dict[str, Any], folder: Path, where: str) -> dict[str, dict[str, Any]]:
    """Every combination of the swept options, by a label such as `seed0` or `epoch10`."""
    labelled = [_labelled(key, values, folder, where) for key, values in sweep.items()]
    if not len(labelled) > 0 or math.prod(map(len, labelled)) > MAX_VARIANTS:
        raise UsageError(f"{where}: a sweep takes one or more options, with at most {MAX_VARIANTS:,} combinations.")
    return {
        "-".join(label for label, _ in combination): dict(zip(sweep, (at for _, at in combination), strict=True))
        for combination in product(*(each.items() for each in labelled))
    }


def _labelled(key: str, values: Any, folder: Path, where: str) -> dict[str, Any]:
    if isinstance(values, str):
        pattern = str(Path(values).expanduser())
        values = sorted(glob.glob(pattern, root_dir=folder, recursive=True), key=natural_key)  # noqa: PTH207
        labels = [_file_label(name, pattern) for name in values]
    elif isinstance(values, list) and values:
        labels = [f"{key}{value}" for value in values]
        if key == "weights":
            folders = zip(*(Path(str(value)).parent.parts for value in values), strict=False)
            shared = [same[0] for same in takewhile(lambda parts: len(set(parts)) == 1, folders)]
            labels = [_file_label(str(value), str(Path(*shared, "*"))) for value in values]
    else:
        raise UsageError(f"{where}: sweep.{key} must be a list of values or a pattern of files, not {values!r:.80}.")
    if len(set(labels)) < len(labels):
        raise UsageError(f"{where}: two values of sweep.{key} would get the same name.")
    return dict(zip(labels, values, strict=True))


def _file_label(name: str, pattern: str) -> str:
    """The path from the first part that varies, so that a checkpoint keeps its name when others are added."""
    fixed = next((at for at, part in enumerate(Path(pattern).parts) if glob.has_magic(part)), -1)
    return "-".join(Path(name).with_suffix("").parts[fixed:])
