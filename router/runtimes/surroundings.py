"""The part of a system prompt that says where and when an agent works, which is the same in no two runs."""

import re

from tierroute.router.backend.protocol import Body
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.tags import note

_START = re.compile(r"<workflow:surroundings>\nWorking directory: (.+)\n")


def surroundings(cwd: str, text: str) -> Block:
    """It is the last block of the system prompt."""
    return note("surroundings", f"Working directory: {cwd}\n\n{text}")


def without_surroundings(request: Body) -> tuple[Body, str | None]:
    """The request without that block, and the working directory that it named."""
    system = request.get("system")
    found = _START.match(system[-1].get("text", "")) if system and isinstance(system, list) else None
    return (request | {"system": request["system"][:-1]}, found[1]) if found else (request, None)
