"""`model="auto"`: the policy of `Router.tiers`, for one request of an app's."""

import logging
from http import HTTPStatus
from typing import Any

from anthropic.types import Message
from anthropic.types.beta import BetaMessage
from pydantic import ValidationError

from tierroute.router.backend.protocol import Body
from tierroute.router.backend.sdk import with_schema_in_prompt
from tierroute.router.tiers import pick_prompt, pick_type, require_passed
from tierroute.router.wrap.backend import Attempt, json_of, side_request
from tierroute.router.wrap.bounds import blocks_of
from tierroute.router.wrap.call import Call
from tierroute.router.wrap.errors import CallRefusedError
from tierroute.router.wrap.event_loops import run_check
from tierroute.router.wrap.request import for_model
from tierroute.schemas.errors import Reject
from tierroute.steps.conversation.trimming import clipped
from tierroute.steps.outputs.output_type import InvalidOutput, OutputType
from tierroute.steps.values.json_data import text_block, texts_of

logger = logging.getLogger("tierroute")

AUTO = "auto"
_PICK_MAX_TOKENS = 2048
_MOST_BYTES_SHOWN = 20_000
_UNCHECKED = ("refusal", "pause_turn", "compaction")
"""A refusal is never taken to another model, and the other two are no answer yet."""


async def route(call: Call) -> Attempt:
    call.may_ask_again()
    return await _Route(call).answer()


class _Route:
    """One request on its way up the tiers."""

    def __init__(self, call: Call) -> None:
        self._call, self._setup, self._body = call, call.setup, json_of(call.request)
        self._tiers = list(call.setup.tiers.values())
        self._check = call.setup.options.check
        self._retry_key = (AUTO, call.request.options.idempotency_key)

    async def answer(self) -> Attempt:
        if not self._tiers:
            raise CallRefusedError(
                "error_rejected", "the data policy allows none of the usual tiers; give wrap `models`"
            )
        if isinstance(first := await self._first_tier(), Attempt):
            return first
        for index in range(first, len(self._tiers)):
            self._setup.recent.note(self._retry_key, index)  # So that the SDK's retry does not pay for the tiers below.
            attempt = await self._call.ask(self._for_tier(self._body, index), reads_stream=bool(self._check))
            if await self._stands(attempt, is_last=index == len(self._tiers) - 1):
                break
        for block in blocks_of(attempt.message or {}):
            if block.get("type") == "tool_use":
                self._setup.recent.note((AUTO, block.get("id")), index)
        return attempt

    async def _first_tier(self) -> int | Attempt:
        """A tool loop stays with the model that called the tool, which has it in its cache."""
        last = self._body["messages"][-1:]
        answered = [(AUTO, block.get("tool_use_id")) for message in last for block in blocks_of(message)]
        for key in (self._retry_key, *answered):
            if (index := self._setup.recent.get(key)) is not None:
                return index
        return 0 if self._check or len(self._tiers) == 1 else await self._pick()

    async def _pick(self) -> int | Attempt:
        """An `Attempt` is the picker's failure."""
        names = list(self._setup.tiers)
        choice = OutputType(pick_type(names))
        body = self._for_tier(_picking(self._body, names, choice), 0)
        attempt = await self._ask_aside(body)
        if attempt.failure and attempt.failure.format_is_refused:
            attempt = await self._ask_aside(with_schema_in_prompt(body))
        if attempt.message is None:
            return attempt
        if attempt.message.get("stop_reason") == "refusal":  # The app gets that model's own answer to its request.
            return 0
        try:
            return names.index(choice.read(texts_of(blocks_of(attempt.message))).value)
        except InvalidOutput:
            logger.warning("%s picked no model, so %s answers", names[0], names[-1])
            return len(names) - 1

    async def _ask_aside(self, body: Body) -> Attempt:
        return await self._call.ask(body, request=side_request(self._call.request, self._call.request.url, body))

    def _for_tier(self, body: Body, index: int) -> Body:
        return self._setup.platform.for_sending(for_model(body, *self._tiers[index]), self._setup.region)

    async def _stands(self, attempt: Attempt, *, is_last: bool) -> bool:
        """A 400 is free, and is how a model says that it lacks an option or the room. A spent budget is a limit."""
        if attempt.message is None:
            return is_last or not (attempt.failure and attempt.failure.status == HTTPStatus.BAD_REQUEST)
        if self._check is None or attempt.message.get("stop_reason") in _UNCHECKED:
            return True
        try:
            message = await self._message_of(attempt)
        except ValidationError:  # From `parse`. At the top, the SDK raises it again.
            return is_last
        try:
            require_passed(await run_check(self._check, message))
        except Reject as reason:
            if is_last:
                raise CallRefusedError("error_rejected", f"no model's answer passed: {reason}", reply=message) from None
            return False
        return True

    async def _message_of(self, attempt: Attempt) -> Any:
        request = self._call.request
        if request.stream or not hasattr(attempt.result, "parse"):
            return (BetaMessage if "beta=true" in request.url else Message).construct(**attempt.message or {})
        return await attempt.result.parse() if self._setup.is_async else attempt.result.parse()


def _picking(body: Body, names: list[str], choice: OutputType) -> Body:
    """The picker sees the words of the request, since its tools and attachments could cost more than it saves."""
    instructions = clipped(_words(body.get("system") or ""), _MOST_BYTES_SHOWN)
    *earlier, last = [_words(message["content"]) for message in body["messages"]] or [""]
    before = "\n\n".join(earlier)[-_MOST_BYTES_SHOWN:]
    shown = [f"Earlier in the conversation:\n{before}\n\nThe message:"] if before else []
    shown.append(clipped(last, _MOST_BYTES_SHOWN).strip() or "[empty]")
    return {
        "max_tokens": _PICK_MAX_TOKENS,
        "system": [text_block(pick_prompt(names, instructions))],
        "messages": [{"role": "user", "content": [text_block(text) for text in shown]}],
        "output_config": {"format": {"type": "json_schema", "schema": choice.wire}},
        **{name: body[name] for name in ("inference_geo", "metadata", "billing_policy") if name in body},
    }


def _words(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] if block["type"] == "text" else f"[{block['type']}]" for block in content)
