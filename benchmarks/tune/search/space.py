"""What can be chosen for each step, and what is assumed of a choice before it has been tried."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tierroute.schemas.models import ALL_EFFORTS, Effort

# These only order the search. What it has measured takes their place.
_COST_OF_EFFORT = {"low": 0.5, "medium": 0.7, "high": 1.0, "xhigh": 1.5, "max": 2.0}
_SHARE_PASSED_UP = 0.1


class Setting(NamedTuple):
    """How one step runs.

    Attributes:
        cascade: The models that take the case in turn when the step's check rejects an answer.
        upgrade: The model that takes the turns of a loop that are of a kind in `upgrade_on`.
    """

    model: str
    effort: Effort | None = None
    votes: int = 1
    cascade: tuple[str, ...] = ()
    upgrade: str | None = None
    upgrade_on: tuple[str, ...] = ()

    @property
    def is_plain(self) -> bool:
        return self.votes == 1 and not self.cascade and not self.upgrade

    @property
    def family(self) -> "Setting":
        """What it has in common with those that differ only in effort."""
        return self._replace(effort=None)

    @property
    def effort_rank(self) -> int:
        """A model's default is never above `high`."""
        return ALL_EFFORTS.index(self.effort or "high")

    def __str__(self) -> str:
        parts = [" then ".join([self.model, *self.cascade])]
        parts += [f"{self.effort} effort"] if self.effort else []
        parts += [f"{self.votes} votes"] if self.votes > 1 else []
        parts += [f"{self.upgrade} on {'/'.join(self.upgrade_on)}"] if self.upgrade else []
        return ", ".join(parts)


Design = tuple[Setting, ...]
"""A setting for each step of a space, in its order."""


def changed(design: Design, step: int, setting: Setting) -> Design:
    return (*design[:step], setting, *design[step + 1 :])


@dataclass(frozen=True)
class Space:
    """`options` has, for each of `steps`, all that it can take. That includes its setting in `original`."""

    steps: Sequence[str]
    options: Sequence[Sequence[Setting]]
    original: Design
    prices: Mapping[str, float]
    """By model. Only their ratios matter."""

    def weight(self, setting: Setting) -> float:
        """About what a step costs with this setting, in a unit of that step's own."""
        return self.price(setting) * _COST_OF_EFFORT[setting.effort or "high"]

    def price(self, setting: Setting) -> float:
        """Its weight, were all efforts alike."""
        above = [*setting.cascade, *filter(None, [setting.upgrade])]
        passed_up = sum(self.prices[model] * _SHARE_PASSED_UP**rung for rung, model in enumerate(above, 1))
        return (self.prices[setting.model] + passed_up) * setting.votes

    def is_no_stronger(self, one: Setting, other: Setting) -> bool:
        """Whether `one` can be expected to fail where `other` has. A dearer model is taken to be a stronger one."""
        if one.effort_rank > other.effort_rank or one.votes > other.votes:
            return False
        if one.cascade and one.cascade != other.cascade:  # With its check, a cascade can beat each of its models.
            return False
        if one.upgrade and not (one.upgrade == other.upgrade and {*one.upgrade_on} <= {*other.upgrade_on}):
            return self._is_at_most(one.upgrade, other.model)
        return self._is_at_most(one.model, other.model)

    def plain(self, step: int) -> list[Setting]:
        """The weakest first."""
        plain = (each for each in self.options[step] if each.is_plain)
        return sorted(plain, key=lambda each: (self.prices[each.model], each.model, each.effort_rank))

    def on_model(self, step: int, model: str, like: Setting) -> Setting | None:
        """The plain option with this model whose effort is nearest to that of `like`."""
        options = (each for each in self.plain(step) if each.model == model)
        return min(options, key=lambda each: abs(each.effort_rank - like.effort_rank), default=None)

    @property
    def models(self) -> list[str]:
        """The cheapest first."""
        return sorted(self.prices, key=self.prices.__getitem__)

    def changes_in(self, design: Design) -> str:
        pairs = zip(self.steps, design, self.original, strict=True)
        return "; ".join(f"{step}: {new}" for step, new, old in pairs if new != old) or "the original"

    def _is_at_most(self, model: str, other: str) -> bool:
        return model == other or self.prices[model] < self.prices[other]
