"""The text of an HTML email, in one pass.

No tree is built: mail is full of unclosed tags, and tree builders drop, or crawl through, what lies that deep.
"""

from html.parser import HTMLParser

_BLOCKS = {"p", "div", "br", "hr", "li", "tr", "blockquote", "pre", "h1", "h2", "h3", "h4", "h5", "h6"}
_MARKS = {"td": " ", "th": " ", "s": "~~", "del": "~~", "strike": "~~", **dict.fromkeys(_BLOCKS, "\n")}
_UNSEEN = {"script", "style", "title"}


def html_as_text(html: str) -> str:
    page = _Page()
    page.feed(html + "<br>")
    # What follows a tag that never ends is kept as it is. `close()` would take quadratic time over it.
    page.pieces.append(page.rawdata.removesuffix("<br>"))
    lines = (" ".join(line.split()) for line in "".join(page.pieces).split("\n"))
    return "\n".join(filter(None, lines))


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._is_unseen = False
        self._keeps_lines = False
        self._link = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.pieces.append(_MARKS.get(tag, ""))
        self._is_unseen = tag in _UNSEEN
        self._keeps_lines |= tag == "pre"
        if tag == "a":
            self._link = dict(attrs).get("href") or ""

    def handle_endtag(self, tag: str) -> None:
        self.pieces.append(_MARKS.get(tag, ""))
        self._is_unseen = False
        self._keeps_lines &= tag != "pre"
        if tag == "a" and self._link.startswith("http"):
            self.pieces.append(f" <{self._link}>")
            self._link = ""

    def handle_data(self, data: str) -> None:
        if not self._is_unseen:
            self.pieces.append(data if self._keeps_lines else data.replace("\n", " "))

    def parse_marked_section(self, i: int, report: int = 1) -> int:
        """Word writes `<![if ...]>`. Older Pythons raise on a section that they do not know, so all are comments."""
        return self.parse_bogus_comment(i)
