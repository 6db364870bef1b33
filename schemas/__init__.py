"""Data only: the parts of a workflow, results, errors, journal entries and the model table."""
