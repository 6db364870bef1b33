"""A small desk whose agent is a hosted session. Every reply and every session here is simulated."""

from pydantic import BaseModel, Field

from tierroute import ManagedAgent, Permissions, Router
from tierroute.testing import Simulator, ToolUse

ACCEPTS = ["soft_cap", "retention"]
BYPASS = Permissions(mode="bypassPermissions")


class Report(BaseModel):
    refunded: float = Field(ge=0)


def hosted(tools=(), **options):
    return ManagedAgent("agent", prompt="Help the customer.", tools=tools, accepts=ACCEPTS, **options)


def desk(step, *script, faults=None, sync=False, **options):
    sim = Simulator(*script, session_faults=faults)
    steps = step if isinstance(step, list) else [step]
    return Router(*steps, client=sim.client() if sync else sim.async_client(), **options), sim


def answer(refunded):
    return ToolUse("final_answer", {"refunded": refunded})


def bash(command):
    return ToolUse("bash", {"command": command})


def read(path):
    return ToolUse("read", {"file_path": path})


def events(sim, kind):
    return [event for session in sim.sessions for event in session.events if event["type"] == kind]
