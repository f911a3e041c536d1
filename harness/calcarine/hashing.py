"""Digests of content and code, the same in every process."""

import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    """A digest of nested JSON values, arrays, bytes and paths."""
    text = json.dumps(parts, sort_keys=True, default=_stand_in)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _stand_in(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return [value.dtype.str, value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, Path) and value.is_file():
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return repr(value)


def code_digest(thing: Any) -> str:
    """A digest of a function's bytecode, or of the methods of an object's class. Works in notebooks too."""
    if hasattr(thing, "__code__"):
        return digest(thing.__code__)
    methods = (method for base in type(thing).__mro__ for method in vars(base).values())
    return digest([method.__code__ for method in methods if hasattr(method, "__code__")])


def source_digest(module_name: str) -> str:
    """A digest of the whole package that a module belongs to, so that edited helpers count."""
    top = sys.modules.get(module_name.partition(".")[0])
    if folders := getattr(top, "__path__", None):
        return digest([file for folder in folders for file in sorted(Path(folder).rglob("*.py"))])
    return digest(Path(getattr(top, "__file__", None) or module_name))


def probes_agree(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> bool:
    """Whether two sketches (a row per layer or array) are equal within float32 rounding."""
    one, other = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    if one.shape != other.shape:
        return False
    return bool(np.all(np.linalg.norm(one - other, axis=-1) <= 2e-5 * np.linalg.norm(one, axis=-1)))
