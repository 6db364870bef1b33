"""`wrap` and `spending`"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tierroute.router.backend.clouds import platform_of
from tierroute.router.backend.sdk import is_sdk_client
from tierroute.router.run.requests import valid_name
from tierroute.router.store.access import StoreOption
from tierroute.router.wrap.books import Books
from tierroute.router.wrap.copies import metered_copy, setups_of
from tierroute.router.wrap.options import Options, WrapSetup
from tierroute.router.wrap.spending import Labels, Spending, Tally
from tierroute.schemas.errors import InputError, WorkflowError
from tierroute.schemas.limits import Budget, DataPolicy, Quota
from tierroute.schemas.models import Model

ClientT = TypeVar("ClientT")


def wrap(
    client: ClientT,
    *,
    name: str | None = None,
    version: str | None = None,
    tenant: str | None = None,
    tags: Mapping[str, str] | None = None,
    store: StoreOption = None,
    budget: Budget | None = None,
    quotas: Sequence[Quota] = (),
    fallback: Mapping[str, Sequence[str]] | None = None,
    models: Sequence[str] | None = None,
    check: Callable[[Any], Any] | None = None,
    data_policy: DataPolicy | None = None,
    model_table: Sequence[Model] = (),
    record: bool = False,
) -> ClientT:
    """A copy of a client of the anthropic SDK whose every Messages call is metered. The client stays as it is.

    Args:
        name: What its calls are booked under, with `version`, `tenant` and `tags`. A `metered` block can set others.
        store: Where each call is booked: the path of a SQLite file, or a store. `spending` works without one.
        budget: A ceiling on all that it and its copies spend in this process.
        quotas: Ceilings shared with all routers and wrapped clients on the store.
        fallback: For each model, those that stand in while it is overloaded, out of reach or retired.
        models: What `model="auto"` chooses from, cheapest first. By default Haiku, Sonnet and Opus.
        check: Gets each `Message` of `model="auto"`. If it returns false or raises `Reject`, the next model is asked.
            Without it, the first model picks the one that answers.
        data_policy: The models and the inference region that its calls are limited to.
        model_table: Rows that add to or replace the built-in prices and limits.
        record: Whether the store also keeps each request and reply.

    Raises:
        WorkflowError: An option cannot be used.
    """
    sdk: Any = client
    if isinstance(client, type) or not is_sdk_client(client):
        problem = f"expected a client of the anthropic SDK, such as Anthropic(), not {client!r:.60}"
        raise WorkflowError(f"client: {problem}", option=("client",))
    options = Options(quotas=quotas, data_policy=data_policy, model_table=model_table, check=check, record=record)
    try:
        labels, tally = Labels.checked(name, tenant, tags), Tally(budget, "the client's")
        version = None if version is None else valid_name(version, "version")
    except InputError as error:
        raise WorkflowError(str(error)) from None
    if earlier := setups_of(client):  # This one now routes and books, so what it leaves unsaid comes from the last.
        inner = earlier[0]
        labels, version, models = inner.labels.under(labels), version or inner.version, models or inner.models
        options = options.over(inner.options)
    setup = WrapSetup(
        options=options,
        labels=labels,
        version=version,
        books=Books(store, keeps_prompts=record) if store is not None or options.quotas else None,
        tally=tally,
        platform=platform_of(client),
        address=str(sdk.base_url),
        is_async=inspect.iscoroutinefunction(sdk.close),
        models=models,
        fallback=fallback,
    )
    wrapped: ClientT = metered_copy(client, [setup, *earlier])
    return wrapped


def spending(client: object) -> Spending:
    """What a wrapped client and its copies have spent in this process."""
    if setups := setups_of(client):
        return Spending(setups[0].tally)
    raise InputError("this client is not wrapped: give the one that tierroute.wrap returned")
