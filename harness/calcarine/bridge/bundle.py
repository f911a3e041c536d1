"""Copy what a model's name stands for into one folder: its registry entry, local code and files."""

import ast
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from importlib.metadata import distribution, entry_points, packages_distributions
from pathlib import Path
from typing import Any

import yaml

from calcarine.errors import UsageError
from calcarine.models.loading import check_model_options
from calcarine.registry import Choice, Registry

REGISTRY = "registry.yaml"


def write_bundle(registry: Registry, choice: Choice, name: str, folder: Path, include: Sequence[Path]) -> list[str]:
    """Write a registry that holds the model under `name`. Returns the packages that it needs, pinned."""
    folder.mkdir()
    origin = registry.catalog.origins["models", choice.spec.name]
    installed = [at.dist for at in entry_points(group="calcarine") if origin.startswith(f"{at.name} (") and at.dist]
    packages = {"calcarine", *(package.name for package in installed)}
    plugin = None if installed else Path(origin)
    if plugin:
        lazy = re.findall(r"^\w+", choice.spec.load) if isinstance(choice.spec.load, str) else []
        providers = packages_distributions()
        packages |= {at for module in _copy_code(plugin, lazy, folder) for at in providers.get(module, [])}
    for path in include:
        base = plugin.parent if plugin else choice.folder.resolve()
        if not path.exists() or not path.resolve().is_relative_to(base):
            raise UsageError(f"--include {path} must be a file or folder below {base}.")
        _copy(path, folder / path.resolve().relative_to(base))

    own, common = check_model_options(choice)
    checked = vars(common) | own
    entry = {"use": choice.use}
    for key, written in choice.options.items():
        entry[key] = _with_copies(written, checked.get(key), folder, Path("files", key))
    content = {"plugins": [plugin.name] if plugin else [], "models": {name: entry}}
    (folder / REGISTRY).write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), "utf-8")
    return [_requirement(package) for package in sorted(packages)]


def _requirement(package: str) -> str:
    """What did not come from an index is never asked of one, where its name may be a stranger's."""
    installed = distribution(package)
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not origin:
        return f"{package}=={installed.version.split('+')[0]}"  # PyPI holds no build such as +cpu
    if "vcs_info" in origin and origin["url"].startswith("https://") and "@" not in origin["url"]:
        return f"{package} @ {origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
    return f"# {package} @ ADDRESS"


def _copy_code(plugin: Path, imported: list[str], folder: Path) -> set[str]:
    """Copy a plugin file and the modules beside it that it imports. Returns all other imports."""
    waiting, seen, others = [plugin.stem, *imported], set(), set()
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        beside = plugin.parent / module
        files = [plugin] if module == plugin.stem else [*plugin.parent.glob(f"{module}.py"), *beside.rglob("*.py")]
        if not files:
            others.add(module)
        for file in files:
            _copy(file, folder / file.relative_to(plugin.parent))
            waiting += _imports(file)
    return others


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:
        return  # the model loads, so it does not use this file
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.split(".")[0]


def _with_copies(written: Any, checked: Any, folder: Path, place: Path) -> Any:
    """An option as it was written, with each path in it leading to a copy."""
    if isinstance(checked, Path):
        _copy(checked, folder / place / checked.resolve().name)
        return (place / checked.resolve().name).as_posix()
    if isinstance(checked, list) and isinstance(written, list):
        pairs = enumerate(zip(written, checked, strict=True))
        return [_with_copies(*pair, folder, place / str(index)) for index, pair in pairs]
    if isinstance(checked, dict) and isinstance(written, dict):
        return dict(zip(written, _with_copies([*written.values()], [*checked.values()], folder, place), strict=True))
    return written


def _copy(source: Path, target: Path) -> None:
    if target.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"The model needs all of {source}, so the submission cannot be written inside it.")
    if not source.exists():
        raise UsageError(f"The model's file {source} does not exist.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", ".git"), dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)
