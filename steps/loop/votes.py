"""Puts a step's opening to its model several times at once, and counts the answers."""

from collections.abc import Awaitable, Callable

from tierroute.schemas.journal import Tally
from tierroute.steps.effects import Effects
from tierroute.steps.loop.transcripts import SideTranscript, Transcript
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.outputs.majority import majority
from tierroute.steps.outputs.output_type import OutputType, Written

Talk = Callable[[Transcript], Awaitable[Written]]


async def vote(effects: Effects, votes: int, answer: OutputType, talk: Talk) -> tuple[Written, Tally]:
    """The open step's conversation is never sent itself. Each vote takes a copy, and has its own repairs in that."""
    step = effects.state.visit.step
    opened = effects.state.conversations[step]

    async def cast(number: int) -> Written | StepFailed:
        try:
            return await talk(SideTranscript(effects, f"vote_{number}", opened.copy()))
        except StepFailed as failure:
            if not failure.is_about_the_answer:
                effects.stop(failure)
            return failure

    cast_votes = await effects.supervise_each(cast, range(1, votes + 1))
    valid = [each for each in cast_votes if isinstance(each, Written)]
    if not valid:
        failures = (each for each in cast_votes if isinstance(each, StepFailed))
        raise min(failures, key=lambda failure: (failure.subtype, failure.reason))
    winner, agreed = majority([answer.output(each, step).data for each in valid], answer.shape)
    return valid[winner], Tally(asked=votes, valid=len(valid), agreed=agreed)
