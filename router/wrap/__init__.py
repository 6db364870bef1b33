"""Puts the calls of an app's own SDK client through the meter."""
