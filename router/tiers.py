"""Builds the ordinary workflows behind `Router.tiers`, whose rules a wrapped client's `model="auto"` shares."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tierroute.router.threads import call_user_code
from tierroute.schemas.edges import Edge
from tierroute.schemas.errors import Reject, WorkflowError
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.kinds.model import Classify, Prompt
from tierroute.steps.kinds.no_model import Function
from tierroute.steps.outputs.output_type import WHOLE
from tierroute.steps.user_context import Context

_PICK = """\
Choose the model that will answer the message. Do not answer it yourself.
From the cheapest to the most capable, the models are: {names}.
Choose the cheapest that is likely to get it right. The first suits simple, routine requests; keep the last for hard \
reasoning and for requests where a mistake is costly."""


def tier_steps(
    prompt: str | None, output: Any, check: Callable[[Any], Any] | None, models: Sequence[str]
) -> list[BaseStep]:
    tiers = tiers_of(models)
    return _picked(prompt, output, tiers) if check is None else _cascade(prompt, output, check, tiers)


def tiers_of(models: Sequence[str]) -> dict[str, str]:
    """The models, by names that a step can have."""
    if isinstance(models, str) or not models or len(set(models)) < len(models):
        raise WorkflowError("models: give a list of different models, from the cheapest to the most capable")
    return {re.sub(r"[^\w-]", "-", model): model for model in models}


def pick_prompt(names: Sequence[str], prompt: str | None) -> str:
    task = f"\n\nThe model will have these instructions:\n{prompt}" if prompt else ""
    return _PICK.format(names=", ".join(names)) + task


def pick_type(names: Sequence[str]) -> Any:
    literal: Any = Literal
    return literal[tuple(names)]


def require_passed(verdict: Any) -> None:
    """Raises `Reject` if what a check returned says so."""
    if verdict not in (True, False, None):
        raise TypeError(f"check must return True or False, or raise Reject; it returned {type(verdict).__name__}")
    if verdict is not None and not verdict:
        raise Reject("the answer did not pass its check")


def _picked(prompt: str | None, output: Any, tiers: dict[str, str]) -> list[BaseStep]:
    answerers: list[BaseStep] = [
        Prompt(name, model=model, prompt=prompt, output=output, sees=()) for name, model in tiers.items()
    ]
    if len(tiers) == 1:
        return answerers
    pick = Classify(
        "pick",
        model=next(iter(tiers.values())),
        prompt=pick_prompt(list(tiers), prompt),
        output=pick_type(list(tiers)),
        next=[Edge(name, when={WHOLE: name}) for name in tiers],
    )
    return [pick, *answerers]


def _cascade(prompt: str | None, output: Any, check: Callable[[Any], Any], tiers: dict[str, str]) -> list[BaseStep]:
    async def run_check(context: Context) -> None:
        require_passed(await call_user_code(check, context.previous))

    steps: list[BaseStep] = []
    for (name, model), above in zip(tiers.items(), [*list(tiers)[1:], None], strict=True):
        # Only a wrong answer moves up. A spent budget is a limit, and says nothing of how hard the task is.
        up = [Edge(above, on=["error_rejected", "error_max_structured_output_retries"])] if above else []
        steps.append(Prompt(name, model=model, prompt=prompt, output=output, next=[Edge(f"check_{name}"), *up]))
        steps.append(Function(f"check_{name}", run_check, next=up))
    return steps
