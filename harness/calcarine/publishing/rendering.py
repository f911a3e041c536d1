"""The templates. HTML is escaped as it is filled in; LaTeX is escaped beforehand."""

import json
import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_HTML = Environment(
    loader=PackageLoader("calcarine.publishing"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_HTML.tests["known"] = math.isfinite
_LATEX = _HTML.overlay("((*", "*))", "(((", ")))", "((=", "=))", autoescape=False)


def _settings(text: str) -> dict[str, str]:
    """A definition, or a set of library versions, as text by key."""
    try:
        items = json.loads(text).items()
    except (ValueError, AttributeError):
        return {"definition": text} if text else {}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in items if key != "bibtex"}


_HTML.filters["settings"] = _settings


def render(template: str, **values: Any) -> str:
    return (_LATEX if template.endswith(".tex") else _HTML).get_template(template).render(values)
