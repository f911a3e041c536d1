from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.common import DeviceOption, MemoryOption, RegistryOption, SuiteOption, open_registry, say
from calcarine.errors import UsageError


def study(
    name: Annotated[str, typer.Argument(help="One of `calcarine list studies`.")],
    suite: SuiteOption = None,
    model: Annotated[list[str] | None, typer.Option(help="Replaces the suite's models. Repeatable.")] = None,
    dataset: Annotated[list[str] | None, typer.Option(help="Replaces the suite's datasets. Repeatable.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="Replaces the suite's metrics. Repeatable.")] = None,
    settings: Annotated[list[str] | None, typer.Option("--set", help="A study's option, as KEY=VALUE.")] = None,
    registry: RegistryOption = None,
    out: Annotated[Path, typer.Option(help="The results folder.")] = Path("results"),
    device: DeviceOption = "auto",
    memory: MemoryOption = None,
) -> None:
    """Run an analysis that writes a netCDF file and figures."""
    open_registry(registry).choose("studies", name)
    if bare := [setting for setting in settings or [] if "=" not in setting]:
        raise UsageError(f"--set takes KEY=VALUE, not {bare[0]!r}.")

    from calcarine.study import run_study

    data = run_study(
        name,
        suite,
        models=model or [],
        datasets=dataset or [],
        metrics=metric or [],
        options=dict(setting.split("=", 1) for setting in settings or []),
        out=out,
        registry=registry,
        device=device,
        memory=memory,
    )
    say(f"{data.attrs['title']}\n{data.attrs['summary']}\nSee {out / 'studies' / name}")
