"""Where Calcarine keeps downloads and caches, and how it writes files."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from calcarine.errors import CalcarineError


def home() -> Path:
    return Path(os.environ.get("CALCARINE_HOME") or platformdirs.user_cache_dir("calcarine")).expanduser()


def files_under(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full or read-only disk by the path that could not be written."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "its disk is full. What was stored is intact; free some space, and the same command resumes"
        raise CalcarineError(f"Cannot write {path}: {cause}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` in one step, so that no reader sees half a file."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
