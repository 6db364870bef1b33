"""Runs an `AgentSdk` step: the SDK's process, behind a gateway on the meter and the gate on tools."""
