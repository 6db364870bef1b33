"""What callers pass to the verbs of a router. `Router.run` and `Router.resume` say what each option means."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, TypedDict

from tierroute.router.readers.messages import blocks_of, data_of, history_of, instructions_of, is_short_text
from tierroute.router.threads import in_thread
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.errors import InputError
from tierroute.schemas.journal import RunStarted
from tierroute.schemas.limits import Budget
from tierroute.schemas.messages import Answer, Message
from tierroute.schemas.runs import RunQuery

MAX_TAGS = 32


def new_run_id() -> str:
    return f"run_{uuid.uuid4().hex}"


def valid_name(name: str, what: str = "run_id") -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 256):
        raise InputError(f"{what} must be text of 1 to 256 printable characters, not {name!r:.60}")
    return name


def valid_tenant(tenant: str | None) -> str | None:
    return None if tenant is None else valid_name(tenant, "tenant")


def valid_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    """A copy. Tags are listed with their run and written at each of its turns, so they must stay small."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping):
        raise InputError(f"tags must be a dict of text, such as {{'channel': 'mail'}}, not {type(tags).__name__}")
    if len(tags) > MAX_TAGS:
        raise InputError(f"a run can have {MAX_TAGS} tags, not {len(tags)}")
    for key, value in tags.items():
        if not (isinstance(key, str) and key.isprintable() and 0 < len(key) <= 64 and "=" not in key):
            raise InputError(f"a tag's key must be text of 1 to 64 printable characters with no '=', not {key!r:.60}")
        valid_name(value, f"the tag {key!r}")
    return dict(tags)


class SubmitOptions(TypedDict, total=False):
    """The options of a new run that can be stored."""

    run_id: str | None
    history: Sequence[Any]
    instructions: str | None
    facts: Mapping[str, Any] | None
    tenant: str | None
    tags: Mapping[str, str] | None


class RunOptions(SubmitOptions, total=False):
    """The options of a new run."""

    deps: Any


@dataclass(frozen=True)
class RunRequest:
    """A message to route, with its options."""

    message: Message
    run_id: str | None = None
    history: Sequence[Any] = ()
    instructions: str | None = None
    facts: Mapping[str, Any] | None = None
    deps: Any = None
    tenant: str | None = None
    tags: Mapping[str, str] | None = None
    sample_key: str | None = None

    async def read(self, workflow: Workflow) -> RunStarted:
        """The run's header. Files and long input are read on a thread, as other runs share the event loop."""
        if is_short_text(self.message) and not self.history:
            return self.header(workflow)
        return await in_thread(lambda: self.header(workflow))

    def header(self, workflow: Workflow) -> RunStarted:
        if not isinstance(self.instructions, str | None) or not isinstance(self.facts, Mapping | None):
            raise InputError("instructions must be text, and facts a dict")
        run_id = new_run_id() if self.run_id is None else valid_name(self.run_id)
        return replace(
            workflow.header(run_id, blocks_of(self.message, "message")),
            history=history_of(self.history or ()),
            instructions=instructions_of(self.instructions),
            facts=data_of(self.facts or {}, "facts"),
            tenant=valid_tenant(self.tenant),
            tags=valid_tags(self.tags),
            sample_key=self.sample_key,
        )


class AnswerOptions(TypedDict, total=False):
    """The options of a resume that can be stored."""

    approve: Iterable[str]
    deny: Iterable[str]
    reply: Message | None
    answers: Iterable[Answer]
    by: str | None
    budget: Budget | None
    tenant: str | None
    switch_model: bool


class ResumeOptions(AnswerOptions, total=False):
    """The options of a resume."""

    deps: Any


@dataclass(frozen=True)
class ResumeRequest:
    """A run to go on with, and any answers for it."""

    run_id: str | None
    approve: Iterable[str] = ()
    deny: Iterable[str] = ()
    reply: Message | None = None
    answers: Iterable[Answer] = ()
    by: str | None = None
    budget: Budget | None = None
    deps: Any = None
    tenant: str | None = None
    switch_model: bool = False

    def __post_init__(self) -> None:
        require_budget(self.budget)
        if not isinstance(self.switch_model, bool):
            raise InputError("switch_model takes True or False; the model is the one that the workflow's step has")
        if self.by is not None:
            valid_name(self.by, "by")


class ForkOptions(TypedDict, total=False):
    """The options of a fork."""

    visit: int
    budget: Budget | None
    deps: Any
    tenant: str | None


@dataclass(frozen=True)
class ForkRequest:
    """A run to copy, and the visit from which the copy goes on."""

    run_id: str
    at: str
    visit: int = 1
    budget: Budget | None = None
    deps: Any = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        require_budget(self.budget)


class RunFilters(TypedDict, total=False):
    """What a list of runs can be narrowed by, beside subtype and tenant. `RunQuery` says what each means."""

    version: str | None
    tags: Mapping[str, str] | None
    thread: str | None
    since: datetime | None
    until: datetime | None


def query_of(
    *,
    version: str | None = None,
    tags: Mapping[str, str] | None = None,
    thread: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> RunQuery:
    for what, text in (("version", version), ("thread", thread)):
        if text is not None:
            valid_name(text, what)
    for what, moment in (("since", since), ("until", until)):
        if moment is not None and not (isinstance(moment, datetime) and moment.utcoffset() is not None):
            raise InputError(f"{what} must be a datetime with a time zone, such as datetime.now(UTC), not {moment!r}")
    return RunQuery(version=version, tags=valid_tags(tags), thread=thread, since=since, until=until)


def require_budget(budget: Budget | None) -> None:
    if not isinstance(budget, Budget | None):
        raise InputError(f"budget must be a Budget, such as Budget(usd=1), not {type(budget).__name__}")


def require_concurrency(concurrency: int) -> None:
    if type(concurrency) is not int or concurrency < 1:
        raise InputError(f"concurrency must be a whole number, 1 or more, not {concurrency!r}")


def require_same_message(stored: RunStarted, new: RunStarted) -> None:
    if stored.message != new.message:
        raise InputError(f"run {new.run_id!r} exists, and was started with another message")
