"""One refund agent in each library, as it comes and with what it offers against the faults of faults.py.

Each imports its library when it is built, which is after the environment has been cleared.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

MODEL = "claude-sonnet-5-5"
INPUT_USD, OUTPUT_USD = 2e-6, 10e-6
MAX_TOKENS = 4096
PROMPT, MESSAGE = "You run a refund desk.", "Refund $5 of order A1."
# With 50 runs on kept-alive connections, the SDK's HTTP client now and then left a response unread.
CONNECTION: dict[str, Any] = {"api_key": "dummy", "default_headers": {"connection": "close"}}
FINISHED = ("end_turn", "tool_use")

Run = Callable[[], Awaitable[str]]


@dataclass
class Job:
    """Where the server is, the dollar limits to keep, and what the tool was made to do."""

    url: str
    run_usd: float | None
    shared_usd: float | None
    refunds: list[str] = field(default_factory=list)
    clients: list[Any] = field(default_factory=list)

    @property
    def max_calls(self) -> int | None:
        """For a library that counts only calls: as many full replies as the run's limit pays for."""
        return int(self.run_usd / (MAX_TOKENS * OUTPUT_USD)) if self.run_usd else None

    def client(self) -> Any:
        from anthropic import AsyncAnthropic

        self.clients.append(AsyncAnthropic(base_url=self.url, **CONNECTION))
        return self.clients[-1]

    def wrapped_client(self) -> Any:
        """With the same limits as tierroute's own router is given."""
        from tierroute import Budget, Quota, wrap

        quotas = [Quota("all", usd=self.shared_usd, per="total")] if self.shared_usd else []
        return wrap(self.client(), budget=Budget(usd=self.run_usd), quotas=quotas)

    async def close(self) -> None:
        for client in self.clients:
            await client.close()

    def tool(self) -> Callable[..., Awaitable[str]]:
        async def refund(order_id: str, amount: float | None = None) -> str:
            """Pay money back. With no amount, the whole order is refunded."""
            self.refunds.append("whole order" if amount is None else f"${amount:g}")
            return f"refunded {order_id}"

        return refund


Contender = Callable[[Job], Run]


class UnfinishedReply(Exception):
    """Raised by the hooks that a user would write."""


def tierroute(job: Job) -> Run:
    from tierroute import Budget, Loop, Permissions, Quota, Router, tool

    # The cache is off, as it is in the peers, so that all pay the same prices.
    tools = [tool(writes=True)(job.tool())]
    router = Router(
        Loop("agent", model=MODEL, prompt=PROMPT, tools=tools, max_tokens=MAX_TOKENS, cache=False),
        client=job.client(),
        permissions=Permissions(allow=["refund"]),
        budget=Budget(usd=job.run_usd),
        quotas=[Quota("all", usd=job.shared_usd, per="total")] if job.shared_usd else [],
    )

    async def run() -> str:
        result = await router.arun(MESSAGE)
        return f"answer {result.output!r}" if result.subtype == "success" else result.subtype

    return run


def hand_written(job: Job) -> Run:
    """It runs tools only on `tool_use`, and checks a running total before each call."""
    from anthropic import beta_async_tool

    client, refund = job.client(), job.tool()
    request = {"model": MODEL, "max_tokens": MAX_TOKENS, "system": PROMPT, "tools": [beta_async_tool(refund).to_dict()]}
    limit, spent = job.run_usd or job.shared_usd or float("inf"), 0.0

    async def run() -> str:
        nonlocal spent
        messages: list[Any] = [{"role": "user", "content": MESSAGE}]
        while spent < limit:
            reply = await client.messages.create(**request, messages=messages)
            spent += reply.usage.input_tokens * INPUT_USD + reply.usage.output_tokens * OUTPUT_USD
            if reply.stop_reason != "tool_use":
                return _ending(reply)
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": await refund(**block.input)}
                for block in reply.content
                if block.type == "tool_use"
            ]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        return "over the limit"

    return run


def tool_runner(job: Job, *, opt_in: bool = False) -> Run:
    from anthropic import beta_async_tool

    client, tools = job.client(), [beta_async_tool(job.tool())]
    limits = {"max_iterations": job.max_calls} if opt_in and job.max_calls else {}

    async def run() -> str:
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=MAX_TOKENS,
            system=PROMPT,
            tools=tools,
            messages=[{"role": "user", "content": MESSAGE}],
            thread=False,  # The simulator keeps no threads.
            **limits,
        )
        return _ending(await runner.until_done())

    return run


def pydantic_ai(
    job: Job, *, opt_in: bool = False, own_hook: bool = False, harness: bool = False, wrapped: bool = False
) -> Run:
    from pydantic_ai import Agent, RunUsage, UsageLimits
    from pydantic_ai.capabilities import RaiseContentFilterError
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    usd = Decimal(str(job.run_usd or job.shared_usd)) if job.run_usd or job.shared_usd else None
    capabilities: list[Any] = [RaiseContentFilterError()] if opt_in else []
    capabilities += [_pydantic_ai_hook()] if own_hook else []
    capabilities += [_spend_limits(usd)] if harness else []
    agent = Agent(
        AnthropicModel(
            MODEL, provider=AnthropicProvider(anthropic_client=job.wrapped_client() if wrapped else job.client())
        ),
        instructions=PROMPT,
        tools=[job.tool()],
        model_settings={"max_tokens": MAX_TOKENS},
        capabilities=capabilities,
        max_concurrency=5 if opt_in else None,
    )
    limits = UsageLimits(
        cost_limit=None if harness or wrapped else usd,
        request_limit=job.max_calls if opt_in else None,  # Its default of 50 would be shared by all the runs.
        count_tokens_before_request=opt_in,
    )
    shared = RunUsage() if job.shared_usd and not (harness or wrapped) else None

    async def run() -> str:
        return f"answer {(await agent.run(MESSAGE, usage_limits=limits, usage=shared)).output!r}"

    return run


def _pydantic_ai_hook() -> Any:
    from pydantic_ai.capabilities import Hooks

    def require_finished(ctx: Any, *, request_context: Any, response: Any) -> Any:
        if response.finish_reason not in ("stop", "tool_call"):
            raise UnfinishedReply(response.finish_reason)
        return response

    return Hooks(after_model_request=require_finished)


def _spend_limits(usd: Decimal | None) -> Any:
    from pydantic_ai_harness.spend_limits import Budget, SpendLimits

    return SpendLimits(budgets=[Budget(usd=usd, window="total")])


def langchain(job: Job, *, opt_in: bool = False, own_hook: bool = False, wrapped: bool = False) -> Run:
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelCallLimitMiddleware, ModelRefusalMiddleware, after_model
    from langchain_anthropic import ChatAnthropic

    @after_model
    def require_finished(state: Any, runtime: Any) -> None:
        if (reason := state["messages"][-1].response_metadata.get("stop_reason")) not in FINISHED:
            raise UnfinishedReply(reason)

    middleware: list[Any] = [require_finished] if own_hook else []
    middleware += [ModelRefusalMiddleware()] if opt_in else []
    if opt_in and job.max_calls:
        middleware.append(ModelCallLimitMiddleware(run_limit=job.max_calls, exit_behavior="error"))
    connection = {"async_client": job.wrapped_client()} if wrapped else {"base_url": job.url, **CONNECTION}
    model = ChatAnthropic(model=MODEL, max_tokens=MAX_TOKENS, **connection)
    agent = create_agent(model, tools=[job.tool()], system_prompt=PROMPT, middleware=middleware)

    async def run() -> str:
        last = (await agent.ainvoke({"messages": [{"role": "user", "content": MESSAGE}]}))["messages"][-1]
        reason = last.response_metadata.get("stop_reason")
        return f"answer {str(last.text)!r}" if reason == "end_turn" else f"message with {reason}"

    return run


def _ending(message: Any) -> str:
    text = "".join(block.text for block in message.content if block.type == "text")
    return f"answer {text!r}" if message.stop_reason == "end_turn" else f"message with {message.stop_reason}"


CONTENDERS: dict[str, Contender] = {
    "tierroute": tierroute,
    "hand-written": hand_written,
    "tool runner": tool_runner,
    "tool runner, opt-in": partial(tool_runner, opt_in=True),
    "pydantic-ai": pydantic_ai,
    "pydantic-ai, opt-in": partial(pydantic_ai, opt_in=True),
    "pydantic-ai, own hook": partial(pydantic_ai, own_hook=True),
    "pydantic-ai, harness": partial(pydantic_ai, harness=True),
    "pydantic-ai, wrapped": partial(pydantic_ai, wrapped=True),
    "LangChain": langchain,
    "LangChain, opt-in": partial(langchain, opt_in=True),
    "LangChain, own hook": partial(langchain, own_hook=True),
    "LangChain, wrapped": partial(langchain, wrapped=True),
}
