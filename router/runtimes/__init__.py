"""Runtimes outside this process that a step can hand its visit to."""
