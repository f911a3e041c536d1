"""The order in which people expect names."""

import re
from typing import Any


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts im2 before im10, whatever the letter case."""
    pieces = re.split(r"([0-9]+)", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name
