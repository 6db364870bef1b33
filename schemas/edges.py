"""How steps point at each other, and at each other's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, get_args

from pydantic import Field, PositiveInt

from tierroute.schemas.results import ErrorSubtype
from tierroute.schemas.spec import Spec, suggest

ERROR_SUBTYPES: tuple[str, ...] = get_args(ErrorSubtype)


@dataclass(frozen=True)
class Edge(Spec):
    """A way from one step to the step named `to`. A step's first matching edge wins.

    `when` maps a field (`action`, `triage.action`, `facts.price`) to a value, a list of values, or comparisons such
    as `{"gt": 400}`. `on` makes this an edge for errors: a subtype, a list, or `"error"` for any.
    `max_visits` is how often one run may take this edge. With `sample`, only that share of the runs that match
    take it, such as 0.02. Each run is drawn once, by its id.
    """

    to: str
    _: KW_ONLY
    when: Mapping[str, Any] | None = None
    on: str | Sequence[str] = ()
    max_visits: PositiveInt | None = None
    sample: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        known = ("error", *ERROR_SUBTYPES)
        for subtype in self.errors:
            if subtype not in known:
                raise self.fault(f"on: {subtype!r} is not an error subtype; {suggest(subtype, known)}", "on")

    @property
    def errors(self) -> Sequence[str]:
        return [self.on] if isinstance(self.on, str) else self.on

    @property
    def tests(self) -> Mapping[str, Any]:
        return self.when or {}

    @property
    def may_be_passed_over(self) -> bool:
        """Even by a run that matches it. That holds at any rate of `sample`, so that a new rate breaks no workflow."""
        return self.max_visits is not None or self.sample is not None


@dataclass(frozen=True)
class Ref(Spec):
    """A value that is looked up when its step runs.

    The path starts with a step's name, `previous`, `facts`, `facts_block`, `message`, `error` or, within an `Each`,
    `item`, and goes on through fields: `Ref("parse.order_id")`. If it has no value, its step fails, unless it is
    `optional`: then the argument is left out.
    """

    path: str
    _: KW_ONLY
    optional: bool = False
