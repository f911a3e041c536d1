"""The names under which columns, variables and coordinates are recognised."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import product


def _spellings(nouns: str, endings: str = "") -> frozenset[str]:
    return frozenset(noun + ending for noun, ending in product(nouns.split(), ["", *endings.split()]))


ROLES = {
    "stimulus": _spellings("stimulus stim image img", "id name") | {"stimuli"},
    "file": _spellings("file filename filepath path imagefile imagepath"),
    "unit": _spellings("unit neuron neuroid cell voxel vertex channel electrode site", "id name"),
    "id": _spellings("id"),
    "condition": _spellings("condition", "id name"),
    "repeat": _spellings("repeat repetition rep trial", "id number index"),
    "time": _spellings("time timebin timems"),
    "response": _spellings("response value rate firingrate spike spikecount count beta"),
    "category": _spellings("category categories class"),
    "group": _spellings("group", "id"),
    "split": _spellings("split fold traintest traintestsplit"),
    "region": _spellings("region area roi brainregion brainarea"),
    "subject": _spellings("subject participant animal monkey", "id"),
}
STIMULUS_LABELS = ("category", "group", "split")
UNIT_LABELS = ("region", "subject")


def plain(name: object) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def tidy(text: str) -> str:
    """Spell alike what looks alike: macOS stores accents apart from their letters, and pasted spaces may not break."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def has_role(name: object, role: str) -> bool:
    return plain(name) in ROLES[role] or plain(name).removesuffix("s") in ROLES[role]


def listed(names: Iterable[object], most: int = 8) -> str:
    quoted = [repr(str(name)) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more
