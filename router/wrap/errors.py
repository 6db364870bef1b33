"""The error of a wrapped client. It is apart from the others because it needs the SDK, which is slow to import."""

from typing import Any

import anthropic
import httpx2

from tierroute.schemas.errors import TierrouteError
from tierroute.schemas.results import ErrorSubtype


# It has no status, and is a `RuntimeError`, because retry policies go by those.
class CallRefusedError(TierrouteError, anthropic.APIError, RuntimeError):
    """A wrapped client would not send a call, or had no answer that passed its check. Trying again will not help.

    Attributes:
        subtype: Why, in the words of a run's result, such as `error_quota`.
        reply: If every answer failed the check, the last one.
    """

    def __init__(self, subtype: ErrorSubtype, reason: str, *, reply: Any = None) -> None:
        super().__init__(reason, httpx2.Request("POST", "/v1/messages"), body=None)
        self.subtype = subtype
        self.reply = reply
