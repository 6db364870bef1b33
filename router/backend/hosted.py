"""Which backends can reach Managed Agents, whose requests are made at Anthropic and so pass through none of them."""

from tierroute.router.backend.clouds import ClaudeApi
from tierroute.router.backend.protocol import RouterBackend, Wrapper
from tierroute.router.backend.sdk import SdkBackend


def innermost(backend: RouterBackend) -> RouterBackend:
    return innermost(backend.wrapped) if isinstance(backend, Wrapper) else backend


def why_no_sessions(backend: RouterBackend) -> str | None:
    if not isinstance(sdk := innermost(backend), SdkBackend):
        return "a hosted session would bypass your own backend's `send`; give the router a client of the SDK"
    if not isinstance(sdk.platform, ClaudeApi):
        return "Bedrock, Vertex and Foundry have no Managed Agents; use a client of Anthropic's own API"
    return None
