from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.common import FolderArgument, say


def remove(
    name: Annotated[str, typer.Argument(help="A model, dataset or metric.")],
    folder: FolderArgument = Path("results"),
    kind: Annotated[str | None, typer.Option(help="model, dataset or metric, if several have the name.")] = None,
) -> None:
    """Drop a model, dataset or metric from a results folder."""
    from calcarine.results.removal import remove as remove_name

    axis, count = remove_name(name, folder, kind)
    say(f"Removed the {axis} {name!r} and its {count} cells from {folder}.")
