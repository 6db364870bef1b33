"""Runs the designs of a search as trials of a comparison, which share their replies."""
