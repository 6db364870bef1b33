"""What keeps a workflow from using the Message Batches API. It is all found before anything is sent or stored."""

import math

from tierroute.router.backend.message_batches import BatchEndpoints
from tierroute.router.lifecycle.setup import Setup
from tierroute.schemas.errors import InputError, WorkflowError


def endpoints_for(setup: Setup) -> BatchEndpoints:
    for agent in setup.agents:
        if agent.workflow.policy.zero_retention:
            whose = f"the data policy of the subagent {agent.prefix[:-1]}" if agent.prefix else "the data policy"
            problem = f"{whose} asks for zero retention, and the API keeps a message batch for 29 days"
            raise WorkflowError(f"batch_api: {problem}", option=("data_policy", "zero_retention"))
    if subagent := setup.subagent_with_own_client:
        raise WorkflowError(f"batch_api: the subagent {subagent} has a client of its own; give it none")
    for agent, step in setup.runtime_steps:
        problem = (
            f"the step {agent.prefix}{step.name} runs in an outside runtime, which cannot wait for a message batch"
        )
        raise WorkflowError(f"batch_api: {problem}; use a Loop, or leave batch_api off")
    return BatchEndpoints(setup.backend)


def require_poll_seconds(seconds: object) -> None:
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise InputError(f"poll_seconds must be a number over 0, not {seconds!r}")
