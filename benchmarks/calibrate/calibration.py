"""What `calibrate` returns: a report that can show itself, and write its policy as a workflow."""

import os
from pathlib import Path

from tierroute.benchmarks.calibrate.report import CalibrationReport


class Calibration(CalibrationReport):
    """The routing policy that `calibrate` chose, and how it did.

    All but `fitted` and `traffic` is held out: in each fold, the policy was fitted and chosen on the other folds.

    Attributes:
        policy: The policy chosen on all the cases, in words. `rule` has it as data.
        enough_data: If not, no routing was tried.
        target_met: Whether the cases show that the policy meets the target, beyond what luck could do.
        target_verdict: `met` if so. Else `missed` if the held-out figure is outside the target, or `not_shown`.
        difference: `accuracy` less that of the `reference`, which is the most accurate single model.
        saved: The part of the reference's cost that the policy does not spend.
        apgr: That of `gap`, for which the signal was chosen inside the folds. `gap_by_signal` has each alone.
        frontier: What the most accurate policy gives, as the limit on its cost rises.
        fitted: What this very policy gives on the cases that it was chosen on, as its workflow would.
        traffic: How this very policy splits those cases among its models.
        units: The independent groups among the `cases`.
        signals: Those that the search used.
    """

    def html(self) -> str:
        """The report with its plot, as one page that needs no other file."""
        from tierroute.benchmarks.calibrate.page import render_page  # It loads jinja2, which is slow.

        return render_page(self)

    def write_workflow(
        self,
        workflow: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        step: str | None = None,
        category_field: str = "category",
        score_field: str | None = None,
        answer_field: str | None = None,
    ) -> list[str]:
        """Write the policy as a new workflow file, with the prompts and checks of `workflow`. Nothing is overwritten.

        Args:
            workflow: The workflow file to start from.
            out: The file to write. The models of its learned steps go beside it.
            step: The step whose model is routed, if the workflow has several with different prompts.
            category_field: Where an edge into that step finds the category, such as `triage.topic`.
            score_field: The field of that step's output that the table's `score` is, if it has several numbers.
            answer_field: The field that the table's `answer` is, if it has several choices.

        Returns:
            What to look at in reviewing it, which also heads the file.
        """
        # These load numpy and the router, which this class does not need.
        from tierroute.benchmarks.calibrate.writing.steps import SignalFields
        from tierroute.benchmarks.calibrate.writing.workflow import write_workflow

        return write_workflow(
            self, Path(workflow), Path(out), step, SignalFields(category_field, score_field, answer_field)
        )
