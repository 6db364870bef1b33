"""Addresses within the page. A fragment such as `#cases?design=loop&kind=wrong` holds the filters of the list."""

import hashlib
from collections.abc import Iterable
from urllib.parse import urlencode

from tierroute.benchmarks.pages.formatting import clip
from tierroute.benchmarks.pages.renderer import spelled_out

_LONGEST = 120


def key(text: str) -> str:
    """The text itself, if an address can hold it, or else a short form that no other text has."""
    if len(text) <= _LONGEST and spelled_out(text) == text:
        return text
    mark = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{spelled_out(clip(text, _LONGEST // 2))} ({mark})"


def route(through: str, stops: Iterable[str]) -> str:
    """`through` is `steps` or `models`, or `reached` for one model anywhere on the way."""
    return f"{through}:{' > '.join(stops)}"


def cell(field: str, value: str) -> str:
    return f"{field}: {value}"


def link(**filters: str) -> str:
    return "#cases?" + urlencode({name: key(value) for name, value in filters.items()}, safe=":")
