"""The `calcarine` command. Each command imports what is heavy only when it runs."""

import os
import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from calcarine.cli import paper, plugins, results, run
from calcarine.errors import CalcarineError, UsageError, explain
from calcarine.terminal import complain, escape_diagnostics, say

app = typer.Typer(
    help="Score vision models against brain recordings.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(run.run)
app.command("list")(plugins.list_names)
app.command("show")(results.show)
app.command("compare")(results.compare)
app.command("partition")(paper.partition)
app.command("categories")(paper.categories)
app.command("plot")(paper.plot)
app.command("methods")(paper.methods)
app.command("publish")(results.publish)
app.command("units")(results.units)
app.command("merge")(results.merge)
app.command("remove")(results.remove)
app.command("new")(plugins.new)
app.command("check")(plugins.check)
app.command("study")(run.study)
app.command("download")(plugins.download)
app.add_typer(plugins.cache_app, name="cache")
app.add_typer(run.trends_app, name="trends")


def _print_version(asked: bool) -> None:
    if asked:
        say(f"calcarine {version('calcarine')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def shorten_spin_waits() -> None:
    """Make torch's idle threads soon sleep, or beside a busy program they would keep a working one from its core.

    It takes effect only before torch is imported, and only with GNU OpenMP, which torch uses on Linux.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")


def main() -> None:
    """Run the command line, with the commands that plugins add. A wrong call exits with 2, another error with 1."""
    shorten_spin_waits()
    escape_diagnostics()
    for point in entry_points(group="calcarine.commands"):
        try:
            app.command(point.name)(point.load())
        except Exception as error:  # a broken plugin must not stop the other commands
            complain(f"The command {point.name} did not load. {explain(error)}")
    try:
        app(prog_name="calcarine")
    except CalcarineError as error:
        complain(f"Error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
