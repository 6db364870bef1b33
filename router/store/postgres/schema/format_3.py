"""Format 3: runs are found by name, version, tags, thread and kind.

The columns come last and have defaults, so a worker of format 2 can finish the run that it has.
"""

MIGRATION = """
ALTER TABLE tierroute.runs
    ADD name text, ADD version text, ADD tags text, ADD thread text, ADD kind text NOT NULL DEFAULT 'run';
CREATE INDEX runs_by_name ON tierroute.runs (name, started_at, run_id) WHERE name IS NOT NULL;
CREATE INDEX runs_by_name_and_subtype ON tierroute.runs (name, subtype, started_at, run_id) WHERE name IS NOT NULL;
CREATE INDEX runs_by_thread ON tierroute.runs (thread, started_at, run_id) WHERE thread IS NOT NULL;
"""
