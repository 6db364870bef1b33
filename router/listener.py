"""Tells whoever streams a run what is happening."""

from collections.abc import Callable, Collection

from tierroute.router.client import OnText
from tierroute.schemas.messages import Event, StepEntered, TextDelta, TextWithdrawn


class Listener:
    """Keeps one rule: the text that was streamed since the last withdrawal is the answer, or on its way to be it."""

    def __init__(self, emit: Callable[[Event], None] | None, speakers: Collection[str]) -> None:
        self._emit = emit
        self._speakers = speakers
        self._shown: list[TextDelta] = []

    def step_entered(self, run_id: str, step: str) -> None:
        if self._emit:
            self._emit(StepEntered(run_id=run_id, step=step))

    def begin_attempt(self, step: str) -> OnText | None:
        """Where the attempt's text goes. With nobody listening to it, the call is not streamed."""
        self.withdraw_unless(None)
        emit = self._emit
        if emit is None or step not in self._speakers:
            return None

        def show(text: str) -> None:
            self._shown.append(TextDelta(step=step, text=text))
            emit(self._shown[-1])

        return show

    def withdraw_unless(self, answer: object) -> None:
        if self._emit and self._shown and answer != "".join(delta.text for delta in self._shown):
            self._emit(TextWithdrawn(step=self._shown[0].step))
            self._shown = []
