"""The `Router`: a checked workflow, and the verbs that run it. Each sync verb only waits for its async form."""

import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Collection,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from copy import copy
from dataclasses import fields, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from tierroute.router.backend.custom import backend_of
from tierroute.router.bulk import Batch, Item, ItemRuns, MapOptions, require_items
from tierroute.router.chats.thread import HISTORY_TOKENS, Thread
from tierroute.router.lifecycle.engine import Engine
from tierroute.router.lifecycle.setup import Setup, require_valid
from tierroute.router.meter.retries.throttle import MAX_IN_FLIGHT, Throttles
from tierroute.router.run.events import in_sync, streamed
from tierroute.router.run.requests import (
    ForkOptions,
    ForkRequest,
    ResumeOptions,
    ResumeRequest,
    RunFilters,
    RunOptions,
    RunRequest,
    require_concurrency,
)
from tierroute.router.store.access import StoreOption, open_store
from tierroute.router.threads import wait_for
from tierroute.router.tiers import tier_steps
from tierroute.router.waves.job import CANCEL_POLL_SECONDS, POLL_SECONDS, Job, cancel
from tierroute.router.waves.results import BatchThroughApi, OnProgress
from tierroute.router.workflow import summary
from tierroute.router.workflow.checks import check as check_workflow
from tierroute.router.workflow.graph import Workflow, WorkflowSpec
from tierroute.router.workflow.subagent import Subagent, Task
from tierroute.schemas.errors import InputError, WorkflowError
from tierroute.schemas.events import Event
from tierroute.schemas.limits import Budget, DataPolicy, Permissions, Quota
from tierroute.schemas.messages import Answer, Message
from tierroute.schemas.models import TIERS, Model
from tierroute.schemas.results import OutputT, Result
from tierroute.schemas.runs import BatchProgress, RunInfo, RunSubtype
from tierroute.steps.hooks import Hook
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.tools.sandbox import Sandbox
from tierroute.steps.tools.tool import MAX_RESULT_BYTES, Tool

T = TypeVar("T")
CheckResult = bool | Awaitable[bool | None] | None


class RouterOptions(TypedDict, total=False):
    """The options of a router, for the ways of building one that pass them on."""

    name: str | None
    version: str | None
    client: Any
    budget: Budget | None
    quotas: Sequence[Quota]
    permissions: Permissions | None
    hooks: Sequence[Hook]
    data_policy: DataPolicy | None
    store: StoreOption
    lease_seconds: float
    retries: int
    fallback: Mapping[str, Sequence[str]] | None
    max_in_flight: int | Mapping[str, int]
    model_table: Sequence[Model]
    make_deps: Callable[[], Any] | None
    sandbox: Sandbox | None


class CopyOptions(RouterOptions, total=False):
    """The options that a copy of a router can have anew."""

    steps: Sequence[BaseStep]
    launch: Mapping[str, Any]


class Router(Generic[OutputT]):
    """A graph of steps, of which the first is the entry. One router serves any number of runs at once.

    Args:
        output: The type that every ending is held to.
        name: Whose runs are whose, where routers share a store. It leaves the runs of another name alone.
        version: Noted in each run that it starts, to tell one deploy's runs from another's.
        client: Any client of the anthropic SDK, sync or async, or a `Backend`. By default it is the environment's.
        budget: The ceiling on each run, on top of its steps' own.
        quotas: Ceilings shared by all runs on the store.
        permissions: Which tools run, wait for approval, or are denied.
        hooks: Your own code at fixed points of each run, such as before a tool.
        data_policy: The models and the inference region that the workflow and its subagents are limited to.
        store: Where runs are kept: the path of a SQLite file, or a store. By default in this router's memory.
        lease_seconds: How long after its worker dies a run can be taken up by another.
        retries: How often a request is sent again after a passing fault. The client's own setting is not used.
        fallback: For each model, those that stand in for it in an outage, in order: `{"opus": ["sonnet"]}`.
        max_in_flight: The most calls at once to each model, or that by model, with `*` for the rest.
        model_table: Rows that add to or replace the built-in prices and limits.
        make_deps: Called for each `run` or `resume` that is given no `deps`.
        sandbox: Which writes a comparison may make, and with what `deps`.

    Raises:
        WorkflowError: The steps do not fit together.
    """

    def __init__(
        self,
        *steps: BaseStep,
        output: type[OutputT] | TypeForm[OutputT] | None = None,
        name: str | None = None,
        version: str | None = None,
        client: Any = None,
        budget: Budget | None = None,
        quotas: Sequence[Quota] = (),
        permissions: Permissions | None = None,
        hooks: Sequence[Hook] = (),
        data_policy: DataPolicy | None = None,
        store: StoreOption = None,
        lease_seconds: float = 30,
        retries: int = 3,
        fallback: Mapping[str, Sequence[str]] | None = None,
        max_in_flight: int | Mapping[str, int] = MAX_IN_FLIGHT,
        model_table: Sequence[Model] = (),
        make_deps: Callable[[], Any] | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        if any(isinstance(step, list | tuple) for step in steps):
            raise WorkflowError("give the steps as separate arguments: Router(*steps)")
        require_valid(lease_seconds, retries)
        spec = WorkflowSpec(
            steps=steps,
            output=output,
            budget=budget,
            quotas=quotas,
            permissions=permissions,
            hooks=hooks,
            data_policy=data_policy,
            model_table=model_table,
            sandbox=sandbox,
            fallback=fallback,
        )
        workflow = Workflow(spec)
        setup = Setup(
            workflow=workflow,
            backend=backend_of(client),
            has_own_client=client is not None,
            store=open_store(store),
            lease_seconds=lease_seconds,
            retries=retries,
            throttles=Throttles(max_in_flight, workflow.table),
            make_deps=make_deps,
            name=name,
            version=version,
        )
        self._engine = _checked_engine(setup)

    @property
    def workflow(self) -> Workflow:
        """The steps and rules as they were built and checked, to be read and never changed."""
        return self._engine.workflow

    @property
    def setup(self) -> Setup:
        """What it runs with, such as its `store`, to be read and never changed."""
        return self._engine.setup

    def with_options(self, **options: Unpack[CopyOptions]) -> Self:
        """A copy with another client, store or any other option but `output`. This router stays as it is.

        The two share what is not given, such as the store and the limit on calls in flight. `steps` replaces the
        steps. `launch` is for the command line, which notes in each run how it was called.
        """
        if unknown := options.keys() - CopyOptions.__optional_keys__:
            raise TypeError(f"with_options() got an unexpected keyword argument {min(unknown)!r}")
        copied = copy(self)
        copied._engine = _checked_engine(_changed(self.setup, dict(options)))
        return copied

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
        from tierroute.router.loader.workflow_file import WorkflowFile

        return WorkflowFile(Path(path), Router).build(**options)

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
        models: Sequence[str] = TIERS,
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
        tenant: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Result[OutputT]:
        """Route one message until the run ends or pauses.

        Args:
            message: Text, or a list of text, `Path`s and SDK content blocks.
            run_id: Your own id. If the store knows it, that run is returned or continued.
            history: Earlier turns of a chat, each with a `role` and `content`.
            instructions: Trusted text for this run, placed after each step's prompt.
            facts: What you know to be true. Every model step is shown it.
            deps: Handed to tools and functions. It is never stored, and no model sees it.
            tenant: Whose run it is. A verb that is given another tenant does not find it.
            tags: Your own labels, by which runs are found and their costs grouped. No model sees them.
        """
        request = RunRequest(message, run_id, history, instructions, facts, deps, tenant, tags)
        return wait_for(self._engine.start(request))

    async def arun(self, message: Message, **options: Unpack[RunOptions]) -> Result[OutputT]:
        """The async form of `run`. If it is cancelled, `resume` takes the run up where it stopped."""
        return await self._engine.start(RunRequest(message, **options))

    def resume(
        self,
        run_id: str | None = None,
        *,
        approve: Iterable[str] = (),
        deny: Iterable[str] = (),
        reply: Message | None = None,
        answers: Iterable[Answer] = (),
        by: str | None = None,
        budget: Budget | None = None,
        deps: Any = None,
        tenant: str | None = None,
        switch_model: bool = False,
    ) -> Result[OutputT]:
        """Go on with a run that is paused, was interrupted, hit a limit or is retryable. Any other is only returned.

        Args:
            run_id: With none, it is the latest run of `tenant`.
            approve: The ids of pending calls to run.
            deny: The ids of pending calls to refuse.
            reply: The answer to the pending question.
            answers: The fuller forms: edited arguments, a reason, a reply tied to its question, what became of a write.
            by: Who decided, for the journal.
            budget: The run's new ceiling, what it has spent included. It also lifts that of the step it stands at.
            switch_model: If a step that the run is in has another model now, go on with that one.
        """
        request = ResumeRequest(run_id, approve, deny, reply, answers, by, budget, deps, tenant, switch_model)
        return wait_for(self._engine.resume(request))

    async def aresume(self, run_id: str | None = None, **options: Unpack[ResumeOptions]) -> Result[OutputT]:
        """The async form of `resume`."""
        return await self._engine.resume(ResumeRequest(run_id, **options))

    def fork(self, run_id: str, *, at: str, **options: Unpack[ForkOptions]) -> Result[OutputT]:
        """Run again from the step `at`, as a new run. The original stays whole, and none of its writes is repeated.

        `visit` is which of the step's visits, the first by default. The other options are those of `resume`.
        """
        return wait_for(self.afork(run_id, at=at, **options))

    async def afork(self, run_id: str, *, at: str, **options: Unpack[ForkOptions]) -> Result[OutputT]:
        """The async form of `fork`."""
        return await self._engine.fork(ForkRequest(run_id, at, **options))

    def stream(
        self, message: Message, *, text_from: Collection[str] | None = None, **options: Unpack[RunOptions]
    ) -> Generator[Event | Result[OutputT], None, None]:
        """Like `run`, but gives events as they happen, and the result last. Closing it cancels the run.

        `text_from` names the steps whose text is streamed. By default they are those whose text can be the answer.
        """
        return in_sync(self.astream(message, text_from=text_from, **options))

    def astream(
        self, message: Message, *, text_from: Collection[str] | None = None, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event | Result[OutputT], None]:
        """The async form of `stream`."""
        request = RunRequest(message, **options)
        return streamed(lambda emit: self._engine.start(request, self._engine.listener(emit, text_from)))

    def stream_resume(
        self, run_id: str | None = None, *, text_from: Collection[str] | None = None, **options: Unpack[ResumeOptions]
    ) -> Generator[Event | Result[OutputT], None, None]:
        """Like `resume`, as a stream."""
        return in_sync(self.astream_resume(run_id, text_from=text_from, **options))

    def astream_resume(
        self, run_id: str | None = None, *, text_from: Collection[str] | None = None, **options: Unpack[ResumeOptions]
    ) -> AsyncGenerator[Event | Result[OutputT], None]:
        """The async form of `stream_resume`."""
        request = ResumeRequest(run_id, **options)
        return streamed(lambda emit: self._engine.resume(request, self._engine.listener(emit, text_from)))

    def thread(self, id: str, *, tenant: str | None = None, history_tokens: int = HISTORY_TOKENS) -> Thread[OutputT]:
        """The chat with this id, which its first message begins. Each tenant has its own ids.

        Once its history is estimated at more than `history_tokens`, the older turns become a summary.
        """
        return Thread(self._engine, id, tenant, history_tokens)

    def map(
        self,
        items: Iterable[Message | Item],
        *,
        concurrency: int = 8,
        budget: Budget | None = None,
        batch_id: str | None = None,
        deps: Any = None,
        tenant: str | None = None,
        tags: Mapping[str, str] | None = None,
        batch_api: bool = False,
        poll_seconds: float = POLL_SECONDS,
        on_progress: OnProgress | None = None,
    ) -> Generator[Result[OutputT], None, None]:
        """Route many messages, and give one result for each, in their order. Closing it cancels the open runs.

        An item that cannot be run gets a failure. Only what would stop every item is raised, such as a missing key.

        Args:
            items: Read as they are needed. An `Item` is known by its id, and a bare message by its position.
            concurrency: The most runs at once.
            budget: A cap in `usd` on the whole batch, its earlier passes included.
            batch_id: Your own name for the batch. Under a known one, each item's run is returned or continued.
            batch_api: Send the model calls through the Message Batches API, at half the price, in waves that can each
                take a day. On a durable store the process can exit, and the same call collects the results later.
            poll_seconds: With `batch_api`, how often to ask whether a wave has ended.
            on_progress: With `batch_api`, it is given a `BatchProgress` before each such wait, and at the end.
        """
        require_items(items, Iterable)
        options = {"budget": budget, "batch_id": batch_id, "deps": deps, "tenant": tenant, "tags": tags}
        return self._batch(concurrency, batch_api, poll_seconds, on_progress, **options).results(items)

    def amap(
        self, items: Iterable[Message | Item] | AsyncIterable[Message | Item], **options: Unpack[MapOptions]
    ) -> AsyncGenerator[Result[OutputT], None]:
        """The async form of `map`."""
        require_items(items, Iterable, AsyncIterable)
        return self._batch(**options).aresults(items)

    def cancel_batch(
        self, batch_id: str, *, tenant: str | None = None, poll_seconds: float = CANCEL_POLL_SECONDS
    ) -> BatchProgress:
        """Cancel the message batches of a `map` with `batch_api`, and stop any process that is running it.

        It waits for them to end and stores what they had finished, which is billed. The same `map` goes on from there.
        """
        return wait_for(self.acancel_batch(batch_id, tenant=tenant, poll_seconds=poll_seconds))

    async def acancel_batch(
        self, batch_id: str, *, tenant: str | None = None, poll_seconds: float = CANCEL_POLL_SECONDS
    ) -> BatchProgress:
        """The async form of `cancel_batch`."""
        return await cancel(self.setup, batch_id, tenant, poll_seconds)

    def _batch(
        self,
        concurrency: int = 8,
        batch_api: bool = False,
        poll_seconds: float = POLL_SECONDS,
        on_progress: OnProgress | None = None,
        **options: Any,
    ) -> Batch | BatchThroughApi:
        require_concurrency(concurrency)
        if not isinstance(batch_api, bool):
            raise InputError(f"batch_api must be True or False, not {batch_api!r:.60}")
        if not batch_api:
            return Batch(ItemRuns(self._engine, **options), concurrency)
        job = Job(self.setup, concurrency=concurrency, poll_seconds=poll_seconds, **options)
        return BatchThroughApi(job, on_progress)

    # These execute nothing. Given a tenant, they find only that tenant's runs.

    def get(self, run_id: str, *, tenant: str | None = None) -> Result[OutputT]:
        """The result of a run that no worker is driving."""
        return wait_for(self.aget(run_id, tenant=tenant))

    async def aget(self, run_id: str, *, tenant: str | None = None) -> Result[OutputT]:
        return await self._engine.get(run_id, tenant)

    def status(self, run_id: str, *, tenant: str | None = None) -> RunInfo:
        """Where a run stands, even while a worker is driving it: its subtype, its step and its cost so far."""
        return self._engine.archive(tenant).info(run_id)

    async def astatus(self, run_id: str, *, tenant: str | None = None) -> RunInfo:
        return await self._engine.ask(self._engine.archive(tenant).info, run_id)

    def runs(
        self,
        *,
        subtype: RunSubtype | None = None,
        tenant: str | None = None,
        limit: int | None = None,
        **filters: Unpack[RunFilters],
    ) -> list[RunInfo]:
        """The runs that fit, the last one started first. `since` and `until` go by when they started."""
        return self._engine.archive(tenant).routers_runs(subtype, limit, **filters)

    async def aruns(
        self,
        *,
        subtype: RunSubtype | None = None,
        tenant: str | None = None,
        limit: int | None = None,
        **filters: Unpack[RunFilters],
    ) -> list[RunInfo]:
        return await self._engine.ask(partial(self.runs, subtype=subtype, tenant=tenant, limit=limit, **filters))

    def export(self, run_id: str, *, tenant: str | None = None) -> dict[str, Any]:
        """All that is stored of a run, as JSON data."""
        return self._engine.archive(tenant).export(run_id)

    async def aexport(self, run_id: str, *, tenant: str | None = None) -> dict[str, Any]:
        return await self._engine.ask(self._engine.archive(tenant).export, run_id)

    def delete(self, run_id: str, *, tenant: str | None = None) -> None:
        """Forget a run and its hosted sessions, though not what quotas have counted. Its id then starts a new run."""
        self._engine.archive(tenant).delete(run_id, self._engine.hosted_sessions())

    async def adelete(self, run_id: str, *, tenant: str | None = None) -> None:
        await self._engine.deleting(partial(self._engine.archive(tenant).delete, run_id))

    def prune(self, *, older_than: timedelta, tenant: str | None = None) -> int:
        """Delete the runs that ended, and the chats that fell idle, longer ago than this, and count the runs.

        Paused and interrupted runs stay, but for a chat that only waits for its user.
        """
        return self._engine.archive(tenant).prune(older_than, self._engine.hosted_sessions())

    async def aprune(self, *, older_than: timedelta, tenant: str | None = None) -> int:
        return await self._engine.deleting(partial(self._engine.archive(tenant).prune, older_than))

    def as_tool(self, name: str, description: str, *, max_result_bytes: int = MAX_RESULT_BYTES) -> Tool[[str], OutputT]:
        """This router as a subagent: a tool that takes a `task`, works on it in its own context, and gives its output.

        It runs within its caller's budgets, permissions, hooks and data policy as well as its own, and on its caller's
        store and `deps`. If it was given no client, it uses its caller's.
        """

        def run_alone(task: Task) -> OutputT:
            return self.run(task).unwrap()

        setup = self.setup
        return Subagent(
            run_alone,
            name=name,
            description=description,
            writes=False,
            max_result_bytes=max_result_bytes,
            workflow=setup.workflow,
            backend=setup.backend if setup.has_own_client else None,
            retries=setup.retries,
            make_deps=setup.make_deps,
        )

    def mermaid(self) -> str:
        """The graph, as a Mermaid flowchart."""
        return summary.mermaid(self.workflow)


def _checked_engine(setup: Setup) -> Engine:
    check_workflow(setup.agents[0])
    return Engine(setup)


def _changed(setup: Setup, options: dict[str, Any]) -> Setup:
    """Each option is turned into the field of the setup that holds it."""
    require_valid(options.get("lease_seconds", setup.lease_seconds), options.get("retries", setup.retries))
    workflow = setup.workflow
    if of_spec := {field.name: options.pop(field.name) for field in fields(WorkflowSpec) if field.name in options}:
        workflow = Workflow(replace(workflow.spec, **of_spec))
    if "client" in options:
        client = options.pop("client")
        options |= {"backend": backend_of(client), "has_own_client": client is not None}
    if "store" in options:
        options["store"] = open_store(options["store"])
    if "max_in_flight" in options:
        options["throttles"] = Throttles(options.pop("max_in_flight"), workflow.table)
    return replace(setup, workflow=workflow, **options)
