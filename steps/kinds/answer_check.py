"""What a `Learned` step does with a model of answers: it lets the answer before it pass, or rejects it."""

import math

from tierroute.steps.edges.references import MISSING, field_of
from tierroute.steps.effects import Effects
from tierroute.steps.kinds.answer_features import Answer, output_text
from tierroute.steps.kinds.answer_model import AnswerModel
from tierroute.steps.outcomes import Done, StepFailed
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import as_number


def check_answer(model: AnswerModel, reject_at: float, effects: Effects) -> Done:
    """As on an edge, an answer that lacks its own score matches nothing, and so passes."""
    last = effects.state.last_outcome
    if last is None or not last.has_output:
        raise StepFailed("error_during_execution", "there is no answer before this step to score")
    number = as_number(field_of(last, model.score_field.split(".")) if model.score_field else MISSING)
    answer = Answer(
        output=output_text(last.output),
        text=effects.state.message_text,
        score=math.nan if number is None else float(number),
        agreement=_agreement(effects.state) if "agreement" in model.numbers else math.nan,
    )
    if (gain := model.score(answer)) is not None and gain >= reject_at:
        reason = f"an earlier answer was set aside, as a learned check scored it {gain:g} (its limit is {reject_at:g})"
        raise StepFailed("error_rejected", reason)
    return Done(effects.output_of(last), passed_on=True)


def _agreement(state: RunState) -> float:
    made = next(done for done in reversed(state.finished) if done.has_output and not done.passed_on)
    if not made.tally:
        raise StepFailed("error_during_execution", f"the model goes by agreement, and {made.step} takes no votes")
    return made.tally.agreement
