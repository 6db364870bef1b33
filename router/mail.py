"""Reads an email as mail programs save it: one text for the headers and the body, then its images and PDFs."""

import base64
import codecs
import email
import email.policy
import re
from collections.abc import Iterator
from contextlib import suppress
from email.message import EmailMessage
from typing import cast

from tierroute.router.files import decode, media_block
from tierroute.router.mail_text import body_text, header_text, one_line_of, payload, transfer_encoding
from tierroute.schemas.errors import InputError
from tierroute.schemas.messages import Block
from tierroute.steps.plain import text_block

MAX_PARTS = 200
MAX_ATTACHMENTS_SHOWN = 20
MAX_IMAGE_BYTES = 5 * 2**20 * 3 // 4
"""The API takes an image of up to 5 MB, as base64."""

_SHOWN_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_TEXT_SUFFIXES = (".txt", ".log", ".csv", ".tsv", ".json", ".xml", ".md")
MAX_ATTACHED_TEXT_BYTES = 200_000


def looks_like_mail(data: bytes) -> bool:
    """For input with no file name, such as stdin: it opens with headers, and one of them only programs write."""
    head = re.split(rb"\r?\n\r?\n", data[:65536].removeprefix(codecs.BOM_UTF8), maxsplit=1)[0]
    opens_with_header = re.match(rb"From |[\w-]+:", head)
    return bool(opens_with_header and re.search(rb"(?im)^(mime-version|message-id|content-type):", head))


def mail_blocks(data: bytes, name: str) -> list[Block]:
    reader = _Reader(name)
    return [text_block(reader.text_of(reader.parse(data))), *reader.media]


class _Reader:
    def __init__(self, name: str) -> None:
        self.media: list[Block] = []
        self._name = name
        self._parts = 0

    def parse(self, data: bytes) -> EmailMessage:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # An editor has saved it again.
            data = decode(data, self._name).encode()
        if b"\n" not in data:
            data = data.replace(b"\r", b"\n")
        self._parts += len(re.findall(rb"(?im)^content-type:", data))
        if self._parts > MAX_PARTS:
            raise InputError(f"{self._name} has more than {MAX_PARTS} parts")
        mail = email.message_from_bytes(data.removeprefix(codecs.BOM_UTF8).lstrip(), policy=email.policy.default)
        if not any(header in mail for header in _SHOWN_HEADERS):
            raise InputError(f"{self._name} is not an email: it has no From, To, Date or Subject header")
        return mail

    def text_of(self, mail: EmailMessage) -> str:
        """Its images and PDFs go to `media`."""
        headers = [f"{key}: {value}" for key in _SHOWN_HEADERS if (value := header_text(mail, key, self._name))]
        bodies, attachments = [], []
        for part in self._leaves(mail):
            if _is_body(part):
                bodies.append(body_text(part, self._name))
            else:
                attachments.append(self._attachment(part))
        return "\n\n".join(filter(None, ["\n".join(headers), *bodies, "\n".join(attachments)]))

    def _leaves(self, part: EmailMessage) -> Iterator[EmailMessage]:
        """Of a body in two forms it gives the longer, since the other may be a stub."""
        if part.get_content_maintype() != "multipart" or not part.is_multipart():
            yield part
            return
        forms = [list(self._leaves(cast("EmailMessage", child))) for child in part.iter_parts()]
        kept = None
        if part.get_content_subtype() == "alternative" and forms:
            kept = max(forms, key=lambda form: sum(len(body_text(leaf, self._name)) for leaf in form if _is_body(leaf)))
        yield from (leaf for form in forms for leaf in form if kept is None or form is kept or not _is_body(leaf))

    def _attachment(self, part: EmailMessage) -> str:
        """It is at least named, so that the model knows even of what it is not shown."""
        filename, kind = one_line_of(part.get_filename("unnamed")), part.get_content_type()
        label, data = f"Attachment: {filename}", payload(part)
        if block := media_block(data):
            if len(self.media) >= MAX_ATTACHMENTS_SHOWN or (block["type"] == "image" and len(data) > MAX_IMAGE_BYTES):
                return f"{label} ({block['source']['media_type']}, not shown: over the limit)"
            self.media.append(block)
            return f"{label} ({block['source']['media_type']})"
        with suppress(InputError, ValueError):
            if kind == "message/rfc822" or filename.lower().endswith(".eml"):
                return f"{label} (an email)\n{self.text_of(self._attached_mail(part))}"
            is_text = kind.startswith("text/") or filename.lower().endswith(_TEXT_SUFFIXES)
            if is_text and len(data) <= MAX_ATTACHED_TEXT_BYTES:
                return f"{label} ({kind})\n{body_text(part, self._name)}"
        return f"{label} ({kind}, not shown)"

    def _attached_mail(self, part: EmailMessage) -> EmailMessage:
        if not part.is_multipart():
            return self.parse(payload(part))
        inner = cast("EmailMessage", part.get_payload(0))
        # The standard forbids base64 here, so the parser took it for a body. Mail programs write it all the same.
        return self.parse(base64.b64decode(payload(inner))) if transfer_encoding(part) == "base64" else inner


def _is_body(part: EmailMessage) -> bool:
    return part.get_content_type() in ("text/plain", "text/html") and not part.is_attachment()
