"""Sends the calls that `wrap` recorded to cheaper models, and says which call sites could move down."""
