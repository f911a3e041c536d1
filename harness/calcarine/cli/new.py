from typing import Annotated

import typer

from calcarine.cli.common import RegistryOption, say
from calcarine.scaffolds import write_plugin


def new(
    kind: Annotated[str, typer.Argument(help="model, dataset or metric.")],
    name: Annotated[str, typer.Argument(help="Its name on the leaderboard.")],
    package: Annotated[bool, typer.Option("--package", help="Write an installable package with a test.")] = False,
    registry: RegistryOption = None,
) -> None:
    """Write a working plugin to start from."""
    written = write_plugin(kind, name, package, registry)
    where = f" --registry {registry}" if registry and not package else ""
    steps = [f"pip install -e ./{written[0].parts[0]}"] if package else []
    steps += [f"calcarine check {name}{where}", f"calcarine run --{kind} {name}{where}"]
    say(f"Wrote {', '.join(map(str, written))}. Edit {written[0]}, then:\n  " + "\n  ".join(steps))
