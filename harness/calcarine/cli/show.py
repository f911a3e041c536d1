from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.table import Column, Table

from calcarine.cli.common import FolderArgument, complain, console, say

if TYPE_CHECKING:
    import xarray as xr


def show(folder: FolderArgument = Path("results")) -> None:
    """Print the leaderboard of a results folder."""
    from calcarine.results.leaderboard import load_leaderboard

    board = load_leaderboard(folder)
    print_tables(board)
    print_problems(board)


def print_tables(board: "xr.Dataset") -> None:
    from calcarine.results.tables import tables

    for table in tables(board):
        columns = (Column(name, overflow="fold") for name in table.header)
        grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in table.rows:
            grid.add_row(*row)
        console().print(table.title, style="bold", soft_wrap=True)
        console().print(grid)
        console().print("\n".join(table.notes), style="dim", soft_wrap=True)
        say("")


def print_problems(board: "xr.Dataset") -> None:
    from calcarine.results.tables import problems

    for line in problems(board):
        complain(line)
