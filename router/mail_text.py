"""The bytes and the text of one part of an email, whichever way it was encoded."""

import email.header
import quopri
import re
from contextlib import suppress
from copy import copy
from email.errors import HeaderParseError
from email.message import EmailMessage
from typing import cast

from tierroute.router.files import decode
from tierroute.router.html_text import html_as_text
from tierroute.schemas.errors import InputError
from tierroute.steps.plain import sendable

MAX_HTML_TAGS = 20_000

_ENCODED_WORDS = re.compile(r"=\?[^?\s]+\?[bq]\?[^?]*\?=(?:\s*=\?[^?\s]+\?[bq]\?[^?]*\?=)*", re.IGNORECASE)
_HTML_CHARSET = re.compile(rb"""<meta[^>]{0,200}charset=["']?([\w-]+)""", re.IGNORECASE)


def header_text(mail: EmailMessage, header: str, name: str) -> str:
    """Read as free text, so that a malformed address is still shown as it was written."""

    def decoded(words: re.Match[str]) -> str:
        with suppress(HeaderParseError):
            return "".join(_in_charset(data, label, name) for data, label in email.header.decode_header(words[0]))
        return words[0]

    charset = next(filter(None, mail.get_charsets()), "windows-1252")  # Some programs write headers in the body's.
    raw = next((value for key, value in mail.raw_items() if key.lower() == header.lower()), "")
    text = decode(raw.encode("ascii", "surrogateescape"), f"the {header} header of {name}", otherwise=charset)
    return one_line_of(_ENCODED_WORDS.sub(decoded, one_line_of(text)))


def one_line_of(text: str) -> str:
    return " ".join(sendable(text).split())


def transfer_encoding(part: EmailMessage) -> str:
    return str(part.get("Content-Transfer-Encoding", "")).strip().lower()


def payload(part: EmailMessage) -> bytes:
    # Space at the end of a line is padding, for which the standard library would miss an encoding or a soft break.
    plain, encoding = copy(part), transfer_encoding(part)
    del plain["Content-Transfer-Encoding"]
    if encoding != "quoted-printable":
        plain["Content-Transfer-Encoding"] = encoding
    data = cast("bytes | None", plain.get_payload(decode=True)) or b""
    if encoding == "quoted-printable":
        return quopri.decodestring(b"\n".join(line.rstrip(b" \t\r") for line in data.split(b"\n")))
    return data


def body_text(part: EmailMessage, name: str) -> str:
    data, is_html = payload(part), part.get_content_subtype() == "html"
    meta = _HTML_CHARSET.search(data[:4096]) if is_html else None
    label = part.get_content_charset() or (meta[1].decode() if meta else None)
    text = re.sub(r"\r\n?", "\n", _in_charset(data, label, f"the body of {name}").removeprefix("\ufeff"))
    if is_html:
        if text.count("<") > MAX_HTML_TAGS:
            raise InputError(f"the HTML of {name} is over the limit of {MAX_HTML_TAGS:,} tags")
        text = html_as_text(text)
    elif str(part.get_param("delsp")).lower() == "yes":  # Flowed text that was wrapped within words.
        text = text.replace(" \n", "")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n"))).strip()


def _in_charset(data: bytes, label: str | None, name: str) -> str:
    """Mail programs use the web's names for charsets, by which iso-8859-1 means Windows-1252."""
    import webencodings

    if label and label.lower() != "us-ascii":  # That one says nothing: it is the default, whatever the bytes are.
        web = webencodings.lookup(label)
        with suppress(LookupError, ValueError):
            return data.decode(web.codec_info.name if web and web.name != "replacement" else label, "replace")
    return decode(data, name)
