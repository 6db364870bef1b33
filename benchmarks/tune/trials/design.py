"""One design of a search as a competitor, which shares its replies with the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.compare.trials.backend import TrialBackend
from tierroute.benchmarks.compare.trials.designs import WorkflowDesign
from tierroute.benchmarks.compare.trials.recording import Recording
from tierroute.benchmarks.compare.trials.spend_cap import Account
from tierroute.benchmarks.compare.trials.waves import Waves
from tierroute.benchmarks.tune.designs.routers import Built
from tierroute.benchmarks.tune.trials.charges import Charge, charges_of
from tierroute.benchmarks.tune.trials.sharing import InFlight, SharingBackend, SharingBatchedBackend
from tierroute.schemas.results import Result
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import digest

ALL_DESIGNS = "tune"
"""The name under which the recording has their replies and their message batches."""


@dataclass(frozen=True)
class Shared:
    """What the designs of one search have in common. `version` is the original's fingerprint."""

    recording: Recording
    version: str
    waves: Waves | None
    in_flight: InFlight


class SharingDesign(WorkflowDesign):
    """All have one salt, for the held-out cases too: a later search may give a recorded case to the other side."""

    def __init__(self, name: str, built: Built, shared: Shared, *, settings: Any) -> None:
        super().__init__(name, built.router)
        self._origins, self._shared, self._waves = built.origins, shared, shared.waves
        self._fingerprint = digest(shared.version, settings, shared.waves is not None)
        self._salt = digest(shared.recording.salt)

    def fingerprint(self) -> str:
        return self._fingerprint

    def charges(self, case: Case) -> list[Charge]:
        """Of its trial on this case. They are in the recording, since that trial may be an earlier pass's."""
        return _codec().validate_python(self._shared.recording.get(self._key(case)) or [])

    def _backend(self, case: Case, repeat: int, recording: Recording, account: Account) -> TrialBackend:
        live, tape, salt = self._setup.backend, recording.tape(ALL_DESIGNS, case.id, repeat), self._salt
        backend: SharingBackend | SharingBatchedBackend
        if waves := self._waves:
            backend = SharingBatchedBackend(live, tape, account, salt=salt, waves=waves, batches=waves.of[ALL_DESIGNS])
        else:
            backend = SharingBackend(live, tape, account, salt=salt)
        backend.in_flight = self._shared.in_flight
        return backend

    def _observed(self, case: Case, results: Sequence[Result[Any]], states: Sequence[RunState]) -> Trial:
        charges = [charge for state in states for charge in charges_of(state, self._workflow.table, self._origins)]
        self._shared.recording.put(self._key(case), _codec().dump_python(charges, mode="json"))
        return super()._observed(case, results, states)

    def _key(self, case: Case) -> str:
        return digest("charges", self._fingerprint, case.id, case.digest)


@cache
def _codec() -> TypeAdapter[list[Charge]]:
    return TypeAdapter(list[Charge])
