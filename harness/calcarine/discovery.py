"""Find plugins on entry points and in local files. A broken one costs only itself."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from calcarine.errors import UsageError, explain, suggest
from calcarine.hashing import digest
from calcarine.specs import CONTRACT_VERSION, SPEC_TYPES, Hooks, Spec


@dataclass
class Catalog:
    """Every spec by kind and name, and why each broken plugin did not load."""

    specs: dict[str, dict[str, Spec]] = field(default_factory=lambda: {kind: {} for kind in SPEC_TYPES})
    origins: dict[tuple[str, str], str] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)

    def add(self, origin: str, load: Callable[[], Any]) -> None:
        try:
            found = _specs_of(load())
        except (Exception, SystemExit) as error:
            self.broken[origin] = explain(error)
            return
        for kind, spec in found:
            if rival := self.origins.get((kind, spec.name)):
                raise UsageError(f"Two {kind} are named {spec.name!r}: one from {rival}, one from {origin}.")
            self.specs[kind][spec.name] = spec
            self.origins[kind, spec.name] = origin


def discover(local_files: Iterable[Path] = ()) -> Catalog:
    catalog = Catalog()
    for point in sorted(entry_points(group="calcarine"), key=lambda point: point.name):
        catalog.add(f"{point.name} ({point.value})", point.load)
    for path in dict.fromkeys(local_files):
        catalog.add(str(path), partial(_import_file, path))
    return catalog


def _import_file(path: Path) -> ModuleType:
    module = ModuleType(f"calcarine_local_{digest(str(path))[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for helpers beside the file
    # Compiled from source, because cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _specs_of(plugin: Any) -> list[tuple[str, Spec]]:
    manager = pluggy.PluginManager("calcarine")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    known = [f"calcarine_{kind}" for kind in SPEC_TYPES]
    implemented = [hook.name for hook in manager.get_hookcallers(plugin) or []]
    if not implemented:
        raise UsageError("It has no function marked with @calcarine.hookimpl.")
    for name in implemented:
        if name not in known:
            raise UsageError(f"There is no hook {name!r}. {suggest(name, known)}")

    found = []
    for kind, spec_type in SPEC_TYPES.items():
        for returned in getattr(manager.hook, f"calcarine_{kind}")():
            for spec in [returned] if isinstance(returned, Spec) else returned:
                if not isinstance(spec, spec_type):
                    raise UsageError(f"calcarine_{kind} gave {spec!r}, not a {spec_type.__name__}.")
                if spec.contract != CONTRACT_VERSION:
                    raise UsageError(
                        f"{spec.name!r} follows plugin contract {spec.contract}; "
                        f"this Calcarine has contract {CONTRACT_VERSION}."
                    )
                found.append((kind, spec))
    return found
