"""Fills a template to make one HTML page, which makes no request and runs no script but its own."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from tierroute.benchmarks.pages.formatting import FILTERS

_SHARED = Path(__file__).with_name("templates")
# Controls, direction overrides that would reorder the words around them, and surrogates, which UTF-8 cannot hold.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Renderer:
    """The maker of one kind of page, from the `page.html` in `templates`, which extends the shared `layout.html`.

    Args:
        filters: Its own template filters, beside the shared ones.
        style: Its own CSS, which follows the shared style sheet.
        script: Its own JavaScript, which its template places.
    """

    def __init__(
        self,
        templates: Path,
        *,
        filters: Mapping[str, Callable[..., Any]] | None = None,
        style: str = "",
        script: str = "",
    ) -> None:
        self._environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader([templates, _SHARED]),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._environment.filters.update({**FILTERS, **(filters or {})})
        # The style and the script are inlined, and the page's content security policy allows them by their hashes.
        style = (_SHARED / "style.css").read_text(encoding="utf-8") + style
        self._environment.globals.update(style=style, style_hash=_hash(style), script=script, script_hash=_hash(script))

    def render(self, **values: Any) -> str:
        return "".join(self.chunks(**values))

    def chunks(self, **values: Any) -> Iterator[str]:
        """The page piece by piece, so that a large one need not be in memory."""
        return (spelled_out(str(chunk)) for chunk in self._environment.get_template("page.html").generate(values))


def spelled_out(text: str) -> str:
    """With an escape in place of each character that a page cannot show."""
    return _UNSHOWABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
