"""What `compare` returns: a report that can show and save itself."""

import os
from pathlib import Path

from tierroute.benchmarks.compare.results.report import ComparisonReport
from tierroute.router.atomic_write import replacing


class Comparison(ComparisonReport):
    """The result of running designs on the same cases, of which the first design is the baseline.

    `labelled` and `trials` are left out of its JSON.

    Attributes:
        recommendation: The design to ship, if the cases show one, and why.
        headline: The recommendation's reason, as one paragraph.
        complete: Whether every trial was run. The cap can stop a comparison early.
        trials: For each design, by name, its trials in the order of the cases and then of the repeats.
    """

    def html(self) -> str:
        """The report, as one page that needs no other file."""
        from tierroute.benchmarks.compare.html.page import render_page  # It loads jinja2, which is slow.

        return render_page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON with every trial, for `saved` to read."""
        from tierroute.benchmarks.compare.saved import (
            json_chunks,  # It loads the router, which this class does not need.
        )

        with replacing(Path(path)) as file:
            file.writelines(json_chunks(self))
