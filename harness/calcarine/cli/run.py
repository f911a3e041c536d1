import logging
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from calcarine.cli.common import DeviceOption, MemoryOption, RegistryOption, SuiteOption, complain, open_registry, say
from calcarine.cli.show import print_problems, print_tables

INTERRUPTED = 130


def run(
    suite: SuiteOption = None,
    model: Annotated[list[str] | None, typer.Option(help="Replaces the suite's models. Repeatable.")] = None,
    dataset: Annotated[list[str] | None, typer.Option(help="Replaces the suite's datasets. Repeatable.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="Replaces the suite's metrics. Repeatable.")] = None,
    registry: RegistryOption = None,
    out: Annotated[Path, typer.Option(help="The results folder. It keeps what it holds.")] = Path("results"),
    device: DeviceOption = "auto",
    memory: MemoryOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if anything was unavailable.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Print the traceback of a plugin's error.")] = False,
) -> None:
    """Score every model on every dataset with every metric."""
    selection = open_registry(registry).select(suite, models=model or [], datasets=dataset or [], metrics=metric or [])

    from calcarine.compute import Compute
    from calcarine.progress import progress_bars
    from calcarine.results.leaderboard import assemble
    from calcarine.results.store import Store
    from calcarine.running.run import Run

    if debug:
        logging.getLogger("calcarine").setLevel(logging.DEBUG)
        logging.getLogger("calcarine").addHandler(logging.StreamHandler())
    try:
        with progress_bars() as progress:
            work = Run(selection, Store(out), Compute.choose(device, memory, progress))
            board = work.execute()
    except KeyboardInterrupt:
        complain(f"Interrupted. Finished cells are kept in {out}; the same command resumes.")
        raise typer.Exit(INTERRUPTED) from None

    this_run = assemble(work.outcomes)[0]
    print_tables(board.sel(dataset=this_run["dataset"].values))
    print_problems(this_run)
    counts = Counter(record.status for record in work.outcomes.values())
    others = [f"{count} {status}" for status, count in sorted(counts.items()) if status != "ok"]
    say(", ".join([f"{counts['ok']} scored ({work.reused} reused)", *others]) + f". See {out / 'leaderboard.nc'}")
    if not counts["ok"]:
        reasons = {record.reason for record in work.outcomes.values() if record.status == "not-applicable"}
        complain(" ".join(["Nothing could be scored.", *sorted(reasons)]))
    if counts["failed"] or not counts["ok"] or (strict and counts["unavailable"]):
        raise typer.Exit(1)
