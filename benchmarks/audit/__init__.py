"""Audits: what sampled reviews and the shares of traffic say of a workflow in production."""
