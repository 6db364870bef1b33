"""Decisions, with no I/O: the loop, the stop table, step kinds, tools, metering and permissions."""
