"""Managed Agents: a step's visit as a session that Anthropic hosts."""
