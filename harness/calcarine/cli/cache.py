from typing import Annotated

import typer
from rich.filesize import decimal

from calcarine.cli.common import say
from calcarine.disk import files_under
from calcarine.downloads import downloads_folder

app = typer.Typer(help="Show or prune the cache. Results folders are never touched.", no_args_is_help=True)


@app.command()
def size() -> None:
    """Show how much the downloads and the cached features hold."""
    from calcarine.extraction.cache import features_folder

    for folder in (downloads_folder(), features_folder()):
        say(f"{folder.name:<10}{decimal(sum(file.stat().st_size for file in files_under(folder))):>10}  {folder}")


@app.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Delete features unused for this many days.")] = 30,
    everything: Annotated[bool, typer.Option("--all", help="Delete all features not in use now.")] = False,
) -> None:
    """Delete cached features, which any run can make again. Downloads stay."""
    from calcarine.extraction import cache

    count, freed = cache.prune(0 if everything else days)
    hint = "" if everything or count else f" Nothing was unused for {days:g} days; --all deletes the rest."
    say(f"Freed {decimal(freed)} from {count} forward passes.{hint}")
