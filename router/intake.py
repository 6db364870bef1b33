"""Stores a message or an answer as the engine does, but leaves the driving to a worker."""

from dataclasses import fields
from typing import Any

from tierroute.router.engine import Engine
from tierroute.router.journal import Journal, info_of, record
from tierroute.router.recovery import interruption
from tierroute.router.views import RunView
from tierroute.schemas.results import Result


class Intake(Engine):
    """A run that has work to do is left stopped and retryable, and listed as `queued`."""

    @classmethod
    def like(cls, engine: Engine) -> "Intake":
        return cls(**{field.name: getattr(engine, field.name) for field in fields(engine)})

    async def _prepare(self, deps: Any) -> Any:
        """It needs no key and makes no deps. The header only notes whether there will be any."""
        return self.make_deps

    async def _drive(self, journal: Journal, deps: Any, stretch: Any) -> Result[Any]:
        await journal.commit()
        state = journal.state
        record(stopped := interruption(state, "it waits for a worker"), state)
        info = info_of(state).model_copy(update={"subtype": "queued"} if stopped.error else {})
        await journal.tenure.append([stopped], info)
        return RunView(self.workflow, state).result()
