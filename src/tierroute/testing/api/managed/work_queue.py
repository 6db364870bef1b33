"""The queue of a self-hosted environment, from which the SDK's worker takes sessions."""

from tierroute.testing.api.managed.resources import now
from tierroute.testing.api.managed.sdk_types import checked
from tierroute.testing.api.managed.session import SimulatedSession
from tierroute.testing.wire.blocks import Json, new_id
from tierroute.testing.wire.errors import Rejected

_STATE_AFTER = {"ack": "starting", "heartbeat": "active", "stop": "stopped"}


class WorkQueue:
    """A session is queued whenever it starts to run and no worker has it. No lease ever runs out."""

    def __init__(self) -> None:
        self._items: dict[str, Json] = {}

    def add(self, session: SimulatedSession) -> None:
        if not any(each["data"]["id"] == session.id and each["state"] != "stopped" for each in self._items.values()):
            item = {"id": new_id("work"), "type": "work", "state": "queued", "metadata": {}, "created_at": now()}
            about = {"environment_id": session.fixed["environment_id"], "data": {"type": "session", "id": session.id}}
            self._items[str(item["id"])] = checked(item | about, "environments.BetaSelfHostedWork")

    def poll(self, environment_id: str) -> Json | None:
        mine = (each for each in self._items.values() if each["environment_id"] == environment_id)
        return next((each for each in mine if each["state"] == "queued"), None)

    def act_on(self, work_id: str, action: str) -> Json:
        if (item := self._items.get(work_id)) is None or action not in _STATE_AFTER:
            raise Rejected(f"There is no work {work_id} to {action}", status=404)
        if item["state"] == "stopped" and action == "stop":
            raise Rejected(f"The work {work_id} has stopped", status=409)
        item["state"] = "stopped" if item["state"] == "stopped" else _STATE_AFTER[action]
        if action != "heartbeat":
            return item
        lease = {"state": item["state"], "lease_extended": item["state"] == "active", "ttl_seconds": 60}
        beat = {"type": "work_heartbeat", "last_heartbeat": now(), **lease}
        return checked(beat, "environments.BetaSelfHostedWorkHeartbeatResponse")
