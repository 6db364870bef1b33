"""Stands between one trial and the API: it records or replays, and keeps the trial out of other designs' caches."""

import asyncio
import json
import time
from decimal import Decimal
from typing import Any

from tierroute.benchmarks.compare.results.trial import CAP_IS_REACHED
from tierroute.benchmarks.compare.trials.recording import Tape
from tierroute.benchmarks.compare.trials.spend_cap import Account
from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.protocol import Body, OnText, Response, RouterBackend, Wrapper
from tierroute.router.runtimes.surroundings import without_surroundings
from tierroute.schemas.errors import MissingKeyError, StoreError, TierrouteError
from tierroute.steps.conversation.encoding import CACHE_MARKER
from tierroute.steps.outcomes import Halt, StepFailed
from tierroute.steps.values.json_data import digest, text_block


class TrialBackend(Wrapper):
    """The backend of one trial. It sends through the design's own only what is not in the recording.

    With an empty `salt`, requests go as they are.
    """

    def __init__(self, live: RouterBackend, tape: Tape, account: Account, *, salt: str) -> None:
        super().__init__(live)
        self._tape, self._recording, self._salt = tape, tape.recording, salt[:8]
        self._account = account
        self._server = digest(live.address)
        self._fatal: TierrouteError | None = None
        self._failures: dict[str, ApiFailure] = {}
        self._given_up: list[str] = []
        self.replayed_seconds = 0.0

    @property
    def failure(self) -> ApiFailure | None:
        """Why a request was never answered, if one was not."""
        return next(iter(self._failures.values()), None)

    def finish(self) -> None:
        """For a trial that has ended. Raises what no other trial would get past either."""
        for key in self._given_up:  # Not before, since an interrupted comparison gives up its calls too.
            self._recording.put(key, {"timed_out": True})
        if self._fatal:
            raise self._fatal
        if self.failure and self.failure.cause == "key_refused" and not self._recording.replays:
            raise MissingKeyError(f"the comparison is stopped, as {self.failure}; set a valid key")

    async def open(self) -> None:
        if not self._recording.replays:
            await self.wrapped.open()

    async def count_tokens(self, prompt: Body, *, region: str | None = None) -> int | None:
        key = self._tape.key_for("count", _portable(prompt))
        if (kept := self._kept(key)) is None and not self._recording.replays:
            kept = {"tokens": await self.wrapped.count_tokens(prompt, region=region)}
            self._keep(key, kept)
        return int(kept["tokens"]) if kept and kept["tokens"] else None

    @property
    def allows_fallback(self) -> bool:
        """A design is scored on its own models, and a replay asks what the recording did, whatever a breaker says."""
        return False

    async def send(self, request: Body, *, on_text: OnText | None = None, region: str | None = None) -> Response:
        # `max_tokens` follows what is left of a cap, so it tells only where it made a difference.
        key = self._tape.key_for(_portable(request) | {"max_tokens": None}) if self._recording.is_kept else ""
        which = key or str(len(request["messages"])) + request["model"]
        self._tape.take(key)
        try:
            response = self._replayed(key, request, region) or await self._sent(key, request, region)
        except ApiFailure as failure:
            if not failure.window_is_full:  # That is the design's own doing, and it may get over it.
                self._tape.give_back(key)
                self._failures[which] = failure
            raise
        except BaseException:
            self._tape.give_back(key)
            raise
        self._failures.pop(which, None)
        return response

    def _replayed(self, key: str, request: Body, region: str | None) -> Response | None:
        kept = self._kept(key)
        if kept and kept.get("region", region) != region:  # It is part of the request as sent, and of its price.
            kept = None
        if kept and kept.get("cwd", cwd := without_surroundings(request)[1]) != cwd:
            # Its thinking is signed for the other prompt, so the API would not go on from it.
            kept = _with_text_replaced(kept, kept["cwd"], str(cwd)) if self._recording.replays else None
        if kept and "timed_out" in kept and self._recording.replays:
            raise TimeoutError
        if kept and "failure" in kept and (self._recording.replays or kept["window_is_full"]):
            raise ApiFailure(
                kept["failure"], retryable=False, maybe_billed=False, window_is_full=kept["window_is_full"]
            )
        if kept and "message" in kept and _has_the_room_it_had(kept, request["max_tokens"]):
            self.replayed_seconds += kept["seconds"]
            multiplier = Decimal(kept.get("regional_multiplier") or self.regional_multiplier(request["model"]))
            return Response(
                kept["message"], simulated=kept["simulated"], regional=kept["regional"], regional_multiplier=multiplier
            )
        if self._recording.replays:
            what = "a prompt, a model, a tool or its result, a limit or the case has changed"
            raise self._halt(self._recording.stale(f"it has no reply for {self._tape.label}, so {what}"))
        return None

    async def _sent(self, key: str, request: Body, region: str | None) -> Response:
        await self._reserve()
        started = time.perf_counter()
        try:
            response = await self.wrapped.send(salted(request, self._salt) if self._salt else request, region=region)
        except ApiFailure as failure:
            self._keep(key, {"failure": str(failure), "window_is_full": failure.window_is_full})
            raise
        except asyncio.CancelledError:
            self._given_up.append(key)
            raise
        sent = {"seconds": time.perf_counter() - started, "max_tokens": request["max_tokens"], "region": region}
        if cwd := without_surroundings(request)[1]:
            sent["cwd"] = cwd
        self._keep(key, vars(response) | {"regional_multiplier": str(response.regional_multiplier)} | sent)
        return response

    async def admit_hosted_call(self) -> None:
        """Its run knows that a refused call was never made, so there is nothing to take off its cost."""
        refused_usd = self._account.refused_usd
        try:
            await self._reserve()
        finally:
            self._account.refused_usd = refused_usd

    async def _reserve(self) -> None:
        try:
            if not await self._account.reserve():
                raise Halt(StepFailed("error_quota", CAP_IS_REACHED, cause="batch_cap"))
        except StoreError as error:
            raise self._halt(error) from None

    def _kept(self, key: str) -> Any:
        """What a rehearsal on the simulator recorded is no answer from the API."""
        kept = self._recording.get(key)
        return kept if kept and (self._recording.replays or kept.get("server") == self._server) else None

    def _keep(self, key: str, value: dict[str, Any]) -> None:
        try:
            self._recording.put(key, value | {"server": self._server})
        except StoreError as error:
            raise self._halt(error) from None

    def _halt(self, error: TierrouteError) -> Halt:
        self._fatal = error
        return Halt(StepFailed("error_during_execution", str(error)))


def _portable(request: Body) -> Body:
    """Without what an outside runtime says of its machine, and with one name for any working directory."""
    rest, cwd = without_surroundings(request)
    return _with_text_replaced(rest, cwd, "{cwd}") if cwd else request


def _with_text_replaced(data: Body, old: str, new: str) -> Body:
    return dict(json.loads(json.dumps(data).replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])))


def _has_the_room_it_had(kept: dict[str, Any], max_tokens: int) -> bool:
    message = kept["message"] if isinstance(kept["message"], dict) else {}
    if message.get("stop_reason") == "max_tokens":
        return bool(kept["max_tokens"] == max_tokens)
    return bool(((message.get("usage") or {}).get("output_tokens") or 0) <= max_tokens)


def salted(request: Body, salt: str) -> Body:
    """The cache goes by prefix, so a tag before the first marker gives each design and repeat a cache of its own."""
    tag, system = f"[trial set {salt}]", request.get("system", [])
    if system and "cache_control" in system[0]:
        return request | {"system": [system[0] | {"text": f"{system[0]['text']}\n\n{tag}"}, *system[1:]]}
    tools = request.get("tools", [])
    last_blocks = (message["content"][-1] for message in request["messages"] if message["content"])
    if not any("cache_control" in block for block in (*tools, *last_blocks)):
        return request
    unmarked = [{name: value for name, value in tool.items() if name != "cache_control"} for tool in tools]
    return request | {"system": [text_block(tag) | CACHE_MARKER, *system]} | ({"tools": unmarked} if tools else {})
