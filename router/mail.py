"""Reads an email as mail programs save it: one text for the headers and the body, then its images and PDFs."""

import codecs
import email
import email.policy
import re
from collections.abc import Iterator
from contextlib import suppress
from email.message import EmailMessage
from typing import cast

from tierroute.router.files import decode, media_block
from tierroute.schemas.errors import InputError
from tierroute.schemas.messages import Block
from tierroute.steps.plain import sendable, text_block

MAX_PARTS = 200
MAX_ATTACHMENTS_SHOWN = 20
MAX_IMAGE_BYTES = 5 * 2**20 * 3 // 4
"""The API takes an image of up to 5 MB, as base64."""

_SHOWN_HEADERS = ("From", "To", "Cc", "Date", "Subject")


def looks_like_mail(data: bytes) -> bool:
    """For input with no file name, such as stdin: it opens with headers, and one of them only programs write."""
    head = re.split(rb"\r?\n\r?\n", data[:65536].removeprefix(codecs.BOM_UTF8), maxsplit=1)[0]
    opens_with_header = re.match(rb"From |[\w-]+:", head)
    return bool(opens_with_header and re.search(rb"(?im)^(mime-version|message-id|content-type):", head))


def mail_blocks(data: bytes, name: str) -> list[Block]:
    if len(re.findall(rb"(?im)^content-type:", data)) > MAX_PARTS:
        raise InputError(f"{name} has more than {MAX_PARTS} parts")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # An editor has saved it again.
        data = decode(data, name).encode()
    mail = email.message_from_bytes(data.removeprefix(codecs.BOM_UTF8).lstrip(), policy=email.policy.default)
    if not any(header in mail for header in _SHOWN_HEADERS):
        raise InputError(f"{name} is not an email: it has no From, To, Date or Subject header")
    media: list[Block] = []
    return [text_block(_as_text(mail, name, media)), *media]


def _as_text(mail: EmailMessage, name: str, media: list[Block]) -> str:
    """Adds the images and PDFs to `media`."""
    headers = [f"{header}: {value}" for header in _SHOWN_HEADERS if (value := _header(mail, header, name))]
    bodies, attachments = [], []
    for part in _parts(mail):
        if part.get_content_type() == "message/rfc822":
            bodies.append("Attached email:\n" + _as_text(cast("EmailMessage", part.get_payload(0)), name, media))
        elif part.get_content_type() in ("text/plain", "text/html") and not part.is_attachment():
            bodies.append(_text(part, name))
        else:
            attachments.append(_attachment(part, name, media))
    return "\n\n".join(filter(None, ["\n".join(headers), *bodies, "\n".join(attachments)]))


def _header(mail: EmailMessage, header: str, name: str) -> str:
    """Read as free text, so that a malformed address is still shown as it was written."""
    raw = next((value for key, value in mail.raw_items() if key.lower() == header.lower()), "")
    unfolded = " ".join(decode(raw.encode("ascii", "surrogateescape"), f"{name}: its {header} header").split())
    return " ".join(sendable(str(email.policy.default.header_factory("Subject", unfolded))).split())


def _parts(part: EmailMessage) -> Iterator[EmailMessage]:
    """The leaves of the tree. Of a body in several forms it gives one: plain text, unless that is blank."""
    if part.get_content_maintype() != "multipart" or not part.is_multipart():
        yield part
        return
    leaves = [leaf for child in part.iter_parts() for leaf in _parts(cast("EmailMessage", child))]
    if part.get_content_subtype() == "alternative":
        has_plain = any(leaf.get_content_type() == "text/plain" and _payload(leaf).strip() for leaf in leaves)
        leaves = [leaf for leaf in leaves if leaf.get_content_type() != ("text/html" if has_plain else "text/plain")]
    yield from leaves


def _payload(part: EmailMessage) -> bytes:
    return cast("bytes | None", part.get_payload(decode=True)) or b""


def _decoded(part: EmailMessage, name: str) -> str:
    """By the declared charset. Mail programs use the web's names, by which iso-8859-1 means Windows-1252."""
    import webencodings

    label = part.get_content_charset("us-ascii")
    if label != "us-ascii":  # That one says nothing: it is the default, whatever the bytes are.
        web = webencodings.lookup(label)
        with suppress(LookupError, ValueError):
            return _payload(part).decode(web.codec_info.name if web and web.name != "replacement" else label, "replace")
    return decode(_payload(part), f"{name}: its body")


def _text(part: EmailMessage, name: str) -> str:
    from inscriptis import get_text

    text = re.sub(r"\r\n?", "\n", _decoded(part, name).removeprefix("\ufeff"))
    if part.get_content_subtype() == "html":
        text = get_text(text)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n"))).strip()


def _attachment(part: EmailMessage, name: str, media: list[Block]) -> str:
    """A line that names it, so that the model knows even of those that it is not shown."""
    data, label = _payload(part), f"Attachment: {' '.join(sendable(part.get_filename('unnamed')).split())}"
    if block := media_block(data):
        if len(media) >= MAX_ATTACHMENTS_SHOWN or (block["type"] == "image" and len(data) > MAX_IMAGE_BYTES):
            return f"{label} ({block['source']['media_type']}, not shown: over the limit)"
        media.append(block)
        return f"{label} ({block['source']['media_type']})"
    if part.get_content_maintype() == "text":
        with suppress(InputError):
            return f"{label} ({part.get_content_type()})\n{_text(part, name)}"
    return f"{label} ({part.get_content_type()}, not shown)"
