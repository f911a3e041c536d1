"""The files of the feature cache. Each holds arrays with checksums, and the probes of the model that made them."""

import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calcarine.disk import features_folder, lock_of, replacing, writing
from calcarine.errors import CalcarineError
from calcarine.io import digest, probes_agree

DAMAGED = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
Probe = list[list[float]]


def cache_folder(key: str) -> Path:
    """Name the folder for a reader's or a projection's key. It changes with the code that fills it."""
    return features_folder() / digest(key, _engine_digest())


@cache
def _engine_digest() -> str:
    """Of the bytecode, which has no comments, and which Python has already compiled."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("[!.]*.py")), here.parent / "linalg.py", here.parent / "contract/layer.py"]
    return digest([SourceFileLoader(file.stem, str(file)).get_code(file.stem) for file in files])


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a folder of the cache, and keep other processes out of it for the time being."""
    with ExitStack() as lock:
        with writing(folder):
            lock.enter_context(lock_of(folder))
            folder.mkdir(exist_ok=True)
            os.utime(folder)  # pruning goes by the last use
        yield


def find_tensors(folder: Path, name: str, probe: Probe, with_features: bool = False) -> Path | None:
    """Find an intact file of that name, made by a model that answered the probe images alike."""
    for path in sorted(folder.glob(f"{digest(name)}-*.npz")):
        try:
            with np.load(path) as stored:
                complete = "stored_features" in stored or not with_features
                if complete and probes_agree(stored["probe"], probe) and not stored.zip.testzip():
                    return path
        except DAMAGED:
            continue
    return None


def save_tensors(folder: Path, name: str, probe: Probe, values: Iterable[tuple[str, Any]]) -> Path:
    """Store named tensors and scalars, one at a time and leaving out any None, and return the file's path."""
    path = folder / f"{digest(name)}-{digest(probe)[:12]}.npz"
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for key, value in chain([("probe", probe)], values):
            if value is not None:
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, value.cpu().numpy() if torch.is_tensor(value) else value)
    return path


def load_tensors(path: Path, device: torch.device) -> dict[str, Any]:
    """Read what `save_tensors` stored, with the tensors on the `device`."""
    try:
        with np.load(path) as stored:
            arrays = {key: stored[key] for key in stored if key != "probe"}
    except DAMAGED as error:
        raise CalcarineError(f"The cached layer {path} changed during the run. Run again.") from error
    return {key: torch.from_numpy(array).to(device) if array.ndim else array.item() for key, array in arrays.items()}
