"""Sends model calls through the Message Batches API. A wave is all the calls that are due, in one batch or several."""
