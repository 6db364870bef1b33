"""What a forecast cannot know without a run: the caller's guesses, checked and filled in for each step."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from tierroute.benchmarks.forecast.edges import Branches
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.errors import InputError, summarize
from tierroute.schemas.results import Value
from tierroute.schemas.spec import suggest
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.kinds.branching import MAX_ITEMS
from tierroute.steps.tools.tool import can_write

OUTPUT_TOKENS = 300
TOOL_TURNS = 2
TOOL_RESULT_TOKENS = 300
ITEMS = 10

ByStep = int | Mapping[str, int]
"""One number for every step, or numbers for some steps by name. The key `*` stands for the others."""
OTHER_STEPS = "*"

_Tokens = Annotated[int, Field(ge=0, le=1_000_000)]
_Turns = Annotated[int, Field(ge=0, le=1_000)]
_Items = Annotated[int, Field(ge=1, le=MAX_ITEMS)]
_Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class Guesses:
    """What the caller gave, by step."""

    output_tokens: Mapping[str, int]
    tool_turns: Mapping[str, int]
    tool_result_tokens: Mapping[str, int]
    items: Mapping[str, int]
    upgraded_turns: Mapping[str, int]
    shares: Mapping[str, Mapping[str, float]]
    cache_hit_rate: float


class Assumptions(Value):
    """Each has the name and the form of the argument that sets it."""

    output_tokens: dict[str, int]
    tool_turns: dict[str, int]
    tool_result_tokens: dict[str, int]
    shares: dict[str, dict[str, float]]
    cache_hit_rate: float
    items: dict[str, int] = Field(default_factory=dict)
    upgraded_turns: dict[str, int] = Field(default_factory=dict)

    def size_of_output(self, step: BaseStep) -> int:
        size = step.output_size
        return size if isinstance(size, int) else int(getattr(self, size)[step.name])


def assume(workflow: Workflow, branches: Branches, guesses: Guesses, joined: Mapping[str, int]) -> Assumptions:
    """A guess that passes a step's `max_tokens` or its budget of turns is lowered to it.

    `joined` has the size of what each step's branches give together, which holds unless that step is named.
    """
    steps = workflow.steps.items()
    loops = [name for name, step in steps if step.toolbox and step.model_calls_tools]
    calls = [name for name, step in steps if step.toolbox and not step.model_calls_tools]
    writers = [name for name, step in steps if step.model_uses or step.output_size == "output_tokens"]
    outputs = _by_step("output_tokens", guesses.output_tokens, writers, OUTPUT_TOKENS, _Tokens)
    outputs |= {name: tokens for name, tokens in joined.items() if name not in guesses.output_tokens}
    turns = _by_step("tool_turns", guesses.tool_turns, loops, TOOL_TURNS, _Turns)
    for step, use in workflow.model_uses:
        outputs[step.name] = min(outputs[step.name], use.room.wanted)
    for name in loops:
        turns[name] = min(
            n for n in (turns[name], workflow.steps[name].limits.turns, workflow.budget.turns) if n is not None
        )
    return Assumptions(
        output_tokens=outputs,
        tool_turns=turns,
        tool_result_tokens=_by_step(
            "tool_result_tokens", guesses.tool_result_tokens, loops + calls, TOOL_RESULT_TOKENS, _Tokens
        ),
        shares=branches.at_first_visit(),
        cache_hit_rate=_checked("cache_hit_rate", guesses.cache_hit_rate, _Fraction),
        items=assumed_items(workflow, guesses),
        upgraded_turns=_upgraded_turns(workflow, guesses, turns),
    )


def _upgraded_turns(workflow: Workflow, guesses: Guesses, tool_turns: Mapping[str, int]) -> dict[str, int]:
    """Unless told, a visit makes one write if it can, and is never stuck or invalid."""
    upgrades = {name: upgrade for name, step in workflow.steps.items() if (upgrade := step.turn_upgrade)}
    given = _by_step("upgraded_turns", guesses.upgraded_turns, upgrades, -1, _Turns)
    assumed = {}
    for name, upgrade in upgrades.items():
        turns = tool_turns.get(name, 0)
        writes = "write" in upgrade.on and turns > 0 and any(map(can_write, workflow.steps[name].toolbox.values()))
        assumed[name] = writes + ("answer" in upgrade.on) if given[name] < 0 else min(given[name], turns + 1)
    return assumed


def assumed_items(workflow: Workflow, guesses: Guesses) -> dict[str, int]:
    steps = [name for name, step in workflow.steps.items() if step.items_from]
    return _by_step("items", guesses.items, steps, ITEMS, _Items)


def by_step(given: ByStep) -> dict[str, int]:
    return {str(name): number for name, number in given.items()} if isinstance(given, Mapping) else {OTHER_STEPS: given}


def checked_shares(shares: object) -> dict[str, dict[str, float]]:
    checked: dict[str, dict[str, float]] = _checked("shares", shares, dict[str, dict[str, _Fraction]])
    return checked


def _by_step(what: str, named: Mapping[str, int], steps: Collection[str], default: int, kind: Any) -> dict[str, int]:
    numbers = {name: _checked(what, number, kind) for name, number in named.items()}
    for name in numbers:
        if name != OTHER_STEPS and name not in steps:
            raise InputError(f"{what}: {name!r} is not a step that this applies to; {suggest(name, steps)}")
    return {name: numbers.get(name, numbers.get(OTHER_STEPS, default)) for name in steps}


def _checked(what: str, value: object, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{what}: {summarize(error)}") from None
