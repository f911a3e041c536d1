"""Carry local plugin files, and the helpers that they import from beside them, to a worker."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from calcarine.discovery import Catalog, discover


@dataclass(frozen=True)
class Sources:
    plugins: list[Path]
    contents: dict[Path, bytes]


def gather(sources: Sources) -> Sources:
    """Add the files imported so far. Those already held stay as they were first read."""
    files = list(sources.plugins)
    for helper in set(_helpers(sources.plugins).values()):
        files += helper.rglob("*.py") if helper.is_dir() else [helper]
    new = {file: file.read_bytes() for file in files if file not in sources.contents and file.is_file()}
    return Sources(sources.plugins, sources.contents | new)


@contextmanager
def unpacked(sources: Sources) -> Iterator[Catalog]:
    """The worker's plugins. It uses the original files if it sees them unchanged, as they may read data nearby."""
    with ExitStack() as stack:
        plugins = sources.plugins
        if not all(_holds(path, content) for path, content in sources.contents.items()):
            root = Path(stack.enter_context(TemporaryDirectory(prefix="calcarine-plugins-")))
            copies = {path: root / path.relative_to(path.anchor) for path in sources.contents}
            for path, copy in copies.items():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(sources.contents[path])
            plugins = [copies[path] for path in plugins]
        imported, search_path = set(sys.modules), list(sys.path)
        sys.path[:0] = [str(path.parent) for path in plugins if path not in sources.plugins]
        importlib.invalidate_caches()
        try:
            yield discover(plugins)
        finally:
            # A worker outlives the run, and the next one may bring edited helpers.
            for name in _helpers(plugins).keys() - imported:
                del sys.modules[name]
            for plugin in plugins:
                if (folder := str(plugin.parent)) in sys.path and folder not in search_path:
                    sys.path.remove(folder)


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False


def _helpers(plugins: Iterable[Path]) -> dict[str, Path]:
    """By module name, the file or package beside a plugin that the module came from."""
    found = {}
    for folder in {plugin.parent for plugin in plugins}:
        for name, module in list(sys.modules.items()):
            file, top = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
            if isinstance(file, str) and file.startswith(str(folder)) and file.endswith(".py"):
                for place in (folder / f"{top}.py", folder / top):
                    if Path(file).is_relative_to(place):
                        found[name] = place
    return found
