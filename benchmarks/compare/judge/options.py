"""A judge as its user describes it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tierroute.benchmarks.compare.judge.question import Grade, GradeStep, prompt_for
from tierroute.router.router import Router
from tierroute.schemas.errors import InputError, WorkflowError
from tierroute.schemas.limits import Budget, DataPolicy
from tierroute.schemas.models import Effort, Model
from tierroute.schemas.spec import Spec


@dataclass(frozen=True)
class Judge(Spec):
    """A `scorer` for `compare`: a model passes or fails each answer by a rubric, and says why.

    Its calls count against `max_usd` and are recorded. It is not told which design gave an answer.

    Attributes:
        rubric: What a right answer does, in plain words.
        client: Any client of the anthropic SDK, or a `Backend`. By default it is the environment's.
        reference: The expected field that holds a good answer. By default `reference`, in the cases that have it.
        budget: The ceiling on one judgement. What it leaves unset is as for a step.
        data_policy: By default, that of the designs.
        model_table: Rows that add to or replace the built-in prices and limits.
    """

    rubric: str
    _: KW_ONLY
    model: str = "opus"
    client: Any = field(default=None, repr=False)
    reference: str | None = None
    effort: Effort | None = None
    budget: Budget | None = None
    data_policy: DataPolicy | None = None
    model_table: Sequence[Model] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rubric.strip():
            raise self.fault("rubric: say what a right answer does")
        router_of(self)  # So that a bad option fails where it is written.

    def fault(self, problem: str, *option: str | int) -> Any:
        return InputError(f"Judge: {problem}")


def router_of(judge: Judge) -> Router[Any]:
    """A judge is an ordinary workflow of one step."""
    try:
        prompt = prompt_for(judge.rubric)
        step = GradeStep(
            "judge", model=judge.model, prompt=prompt, output=Grade, effort=judge.effort, budget=judge.budget
        )
        return Router(step, client=judge.client, data_policy=judge.data_policy, model_table=judge.model_table)
    except WorkflowError as error:
        raise InputError(f"Judge: {error.problem}") from None
