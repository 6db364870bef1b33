"""The `Router`: a checked workflow, and the verbs that run it. Each sync verb only waits for its async form."""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from tierroute.router import overview
from tierroute.router.answers import new_answers
from tierroute.router.checks import check as check_workflow
from tierroute.router.client import Connection
from tierroute.router.engine import Engine
from tierroute.router.store import MemoryStore, Store
from tierroute.router.threads import uninterrupted, wait_for
from tierroute.router.tiers import tier_steps
from tierroute.router.workflow import Workflow, WorkflowSpec
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.limits import Budget, Permissions, Quota
from tierroute.schemas.messages import Answer, Event, Message
from tierroute.schemas.models import Model
from tierroute.schemas.results import OutputT, Result
from tierroute.steps.step import Step

T = TypeVar("T")
CheckResult = bool | Awaitable[bool | None] | None


class RouterOptions(TypedDict, total=False):
    client: Any
    budget: Budget | None
    quotas: Sequence[Quota]
    permissions: Permissions | None
    store: Store | None
    retries: int
    model_table: Sequence[Model]
    make_deps: Callable[[], Any] | None


class Router(Generic[OutputT]):
    """A graph of steps, of which the first is the entry. One router serves any number of runs at once.

    Args:
        output: The type that every ending is held to.
        client: Any client of the anthropic SDK, sync or async. By default one is made from the environment.
        budget: The ceiling on each run, on top of its steps' own.
        quotas: Ceilings shared by all runs on the store.
        permissions: Which tools run, wait for approval, or are denied.
        store: Where journals are kept. By default in this router's memory.
        retries: How often a request is sent again after a passing fault. The client's own setting is not used.
        model_table: Rows that add to or replace the built-in prices and limits.
        make_deps: Called for each `run` or `resume` that is given no `deps`.

    Raises:
        WorkflowError: The steps do not fit together.
    """

    def __init__(
        self,
        *steps: Step,
        output: type[OutputT] | TypeForm[OutputT] | None = None,
        client: Any = None,
        budget: Budget | None = None,
        quotas: Sequence[Quota] = (),
        permissions: Permissions | None = None,
        store: Store | None = None,
        retries: int = 3,
        model_table: Sequence[Model] = (),
        make_deps: Callable[[], Any] | None = None,
    ) -> None:
        if any(isinstance(step, list | tuple) for step in steps):
            raise WorkflowError("give the steps as separate arguments: Router(*steps)")
        if not isinstance(store, Store | None):
            raise WorkflowError(f"store: expected a store such as MemoryStore(), not {type(store).__name__}")
        if not isinstance(retries, int) or retries < 0:
            raise WorkflowError("retries: expected a whole number, 0 or more", option=("retries",))
        spec = WorkflowSpec(
            steps=steps, output=output, budget=budget, quotas=quotas, permissions=permissions, model_table=model_table
        )
        self._workflow = Workflow(spec)
        check_workflow(self._workflow)
        self._engine = Engine(
            workflow=self._workflow,
            connection=Connection(client),
            store=MemoryStore() if store is None else store,
            retries=retries,
            make_deps=make_deps,
        )

    @overload
    @staticmethod
    def from_file(
        path: str | os.PathLike[str], *, output: type[T] | TypeForm[T], **options: Unpack[RouterOptions]
    ) -> "Router[T]": ...

    @overload
    @staticmethod
    def from_file(path: str | os.PathLike[str], **options: Unpack[RouterOptions]) -> "Router[Any]": ...

    @staticmethod
    def from_file(path: str | os.PathLike[str], **options: Any) -> "Router[Any]":
        """Build a router from a workflow file, which is trusted like code. `options` outrank the file's."""
        from tierroute.router.workflow_file import WorkflowFile

        return WorkflowFile(Path(path)).build(Router, **options)

    @overload
    @staticmethod
    def tiers(
        prompt: str | None = None,
        *,
        check: Callable[[str], CheckResult] | None = None,
        models: Sequence[str] = ...,
        **options: Unpack[RouterOptions],
    ) -> "Router[str]": ...

    @overload
    @staticmethod
    def tiers(
        prompt: str | None = None,
        *,
        output: type[T] | TypeForm[T],
        check: Callable[[T], CheckResult] | None = None,
        models: Sequence[str] = ...,
        **options: Unpack[RouterOptions],
    ) -> "Router[T]": ...

    @staticmethod
    def tiers(
        prompt: str | None = None,
        *,
        output: Any = str,
        check: Callable[[Any], CheckResult] | None = None,
        models: Sequence[str] = ("haiku", "sonnet", "opus"),
        **options: Any,
    ) -> "Router[Any]":
        """Route one prompt across `models`, cheapest first.

        With `check`, each model answers in turn until `check(answer)` neither returns `False` nor raises `Reject`.
        Without it, the first model picks the one that answers.
        """
        return Router(*tier_steps(prompt, output, check, models), output=output, **options)

    def run(
        self,
        message: Message,
        *,
        run_id: str | None = None,
        history: Sequence[Any] = (),
        instructions: str | None = None,
        facts: Mapping[str, Any] | None = None,
        deps: Any = None,
    ) -> Result[OutputT]:
        """Route one message until the run ends or pauses.

        Args:
            message: Text, or a list of text, `Path`s and SDK content blocks.
            run_id: Your own id. If the store knows it, that run is returned or continued.
            history: Earlier turns of a chat, each with a `role` and `content`.
            instructions: Trusted text for this run, placed after each step's prompt.
            facts: What you know to be true. Every model step is shown it.
            deps: Handed to tools and functions. It is never stored, and no model sees it.
        """
        return wait_for(self._engine.start(self._engine.header(message, run_id, history, instructions, facts), deps))

    async def arun(
        self,
        message: Message,
        *,
        run_id: str | None = None,
        history: Sequence[Any] = (),
        instructions: str | None = None,
        facts: Mapping[str, Any] | None = None,
        deps: Any = None,
    ) -> Result[OutputT]:
        """The async form of `run`. If it is cancelled, `resume` takes the run up where it stopped."""
        return await self._engine.start(self._engine.header(message, run_id, history, instructions, facts), deps)

    def resume(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Iterable[str] = (),
        reply: Message | None = None,
        answers: Iterable[Answer] = (),
        by: str | None = None,
        deps: Any = None,
    ) -> Result[OutputT]:
        """Go on with a run that is paused, or that failed in a retryable way. Any other run is only returned.

        Args:
            approve: The ids of pending calls to run.
            deny: The ids of pending calls to refuse.
            reply: The answer to the pending question.
            answers: The fuller forms: a denial's reason, a reply tied to its question, what became of a write.
            by: Who decided, for the journal.
        """
        return wait_for(
            self.aresume(run_id, approve=approve, deny=deny, reply=reply, answers=answers, by=by, deps=deps)
        )

    async def aresume(
        self,
        run_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Iterable[str] = (),
        reply: Message | None = None,
        answers: Iterable[Answer] = (),
        by: str | None = None,
        deps: Any = None,
    ) -> Result[OutputT]:
        """The async form of `resume`."""
        given = partial(new_answers, approve=approve, deny=deny, reply=reply, answers=answers, by=by)
        return await self._engine.resume(run_id, given, deps)

    def stream(
        self,
        message: Message,
        *,
        run_id: str | None = None,
        history: Sequence[Any] = (),
        instructions: str | None = None,
        facts: Mapping[str, Any] | None = None,
        deps: Any = None,
    ) -> Generator[Event | Result[OutputT], None, None]:
        """Like `run`, but gives events as they happen, and the result last. Closing it cancels the run."""
        events = self.astream(
            message, run_id=run_id, history=history, instructions=instructions, facts=facts, deps=deps
        )

        async def following() -> Event | Result[OutputT] | None:
            return await anext(events, None)

        try:
            while (item := wait_for(following())) is not None:
                yield item
        finally:
            if not sys.is_finalizing():  # By then the background loop has stopped, and would never answer.
                wait_for(events.aclose())

    async def astream(
        self,
        message: Message,
        *,
        run_id: str | None = None,
        history: Sequence[Any] = (),
        instructions: str | None = None,
        facts: Mapping[str, Any] | None = None,
        deps: Any = None,
    ) -> AsyncGenerator[Event | Result[OutputT], None]:
        """The async form of `stream`."""
        header = self._engine.header(message, run_id, history, instructions, facts)
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        running = asyncio.create_task(self._engine.start(header, deps, events.put_nowait))
        running.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while (event := await events.get()) is not None:
                yield event
            yield running.result()
        finally:
            running.cancel()
            await uninterrupted(asyncio.wait([running]))

    def get(self, run_id: str) -> Result[OutputT]:
        """The result of a run that has ended or is paused. Nothing is executed."""
        return wait_for(self.aget(run_id))

    async def aget(self, run_id: str) -> Result[OutputT]:
        """The async form of `get`."""
        return await self._engine.get(run_id)

    def mermaid(self) -> str:
        """The graph, as a Mermaid flowchart."""
        return overview.mermaid(self._workflow)
