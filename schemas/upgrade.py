"""Which turns of a loop go to a stronger model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from tierroute.schemas.models import Effort
from tierroute.schemas.spec import Spec, suggest

UpgradeTrigger = Literal["write", "answer", "invalid", "stuck"]
TRIGGERS: tuple[UpgradeTrigger, ...] = get_args(UpgradeTrigger)


@dataclass(frozen=True)
class Upgrade(Spec):
    """Gives some turns of a `Loop` to a stronger model, in the same conversation.

    The loop's own model tries each turn. If that turn is of a kind listed in `on`, it is paid for and discarded
    before any of its tools runs, and `model` takes the turn in its place.

    Attributes:
        model: An alias (`haiku`, `sonnet`, `opus`), or an id from the model table.
        on: `write` is a call to a tool that can write, and `answer` is the step's answer. `invalid` is an answer that
            does not fit the output, or a call that does not fit a tool. `stuck` is more calls that lead nowhere.
        effort: How hard `model` thinks. The loop's own `effort` and `thinking` do not apply to it.
        stay: Whether `model` then keeps the loop for the rest of the run.
    """

    model: str
    _: KW_ONLY
    on: str | Sequence[str] = ("write", "invalid", "stuck")
    effort: Effort | None = None
    stay: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = [self.on] if isinstance(self.on, str) else self.on
        if not listed:
            raise self.fault(f"on: list at least one of {', '.join(TRIGGERS)}", "on")
        for name in listed:
            if name not in TRIGGERS:
                raise self.fault(f"on: there is no {name!r}; {suggest(name, TRIGGERS)}", "on")
        # In one order, so that two upgrades that do the same are equal.
        object.__setattr__(self, "on", tuple(name for name in TRIGGERS if name in listed))
