"""The cases of a comparison with what scores them, checked against its designs before anything is spent."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.labels import with_labels_read
from tierroute.benchmarks.cases.provenance import label_caveats
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.conclusion import conclude, escalation_in
from tierroute.benchmarks.compare.inputs import (
    FilePath,
    as_reported,
    cases_of,
    require_fields,
    require_known_escalation,
)
from tierroute.benchmarks.compare.judge.judging import Judging
from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.benchmarks.compare.results.contrasts import Trials
from tierroute.benchmarks.compare.trials.designs import Design
from tierroute.benchmarks.compare.trials.scoring import Scorer


class ScoredCases:
    """`scorer` is the user's function and `judging` their judge. With neither, the labels of `cases` say."""

    def __init__(
        self,
        designs: Sequence[Design],
        cases: FilePath | Iterable[Case],
        scorer: Scorer | Judge | None,
        escalation: Mapping[str, Any] | None,
    ) -> None:
        labelled = cases_of(cases, has_scorer=scorer is not None)
        self.scorer = None if isinstance(scorer, Judge) else scorer
        self.judging = Judging(scorer, designs, labelled) if isinstance(scorer, Judge) else None
        labelled = self.judging.cases if self.judging else labelled
        for design in designs:
            design.require_able(labelled)
        for design in designs if scorer is None else ():
            require_fields(design, labelled)
        shapes = [design.shape for design in designs]
        self.cases, self._warnings = (labelled, []) if self.scorer else with_labels_read(labelled, shapes)
        require_known_escalation(escalation or {}, self.cases)
        self.escalation = escalation_in([*map(as_reported, self.cases)]) if escalation is None else escalation

    def concluded(
        self,
        designs: Sequence[Design],
        cases: Sequence[Case],
        trials: Trials,
        *,
        repeats: int,
        margin: float,
        warnings: Iterable[str] = (),
    ) -> Comparison:
        """Of the trials on all of the cases, or on some."""
        reported = [as_reported(case) for case in cases]
        comparison = conclude(designs, reported, trials, repeats=repeats, margin=margin, escalation=self.escalation)
        if self.judging:
            comparison = comparison.model_copy(update={"judge": self.judging.report(repeats)})
        comparison.warnings[:0] = label_caveats(case.labelled_by for case in cases)
        comparison.warnings.extend([*warnings, *self._warnings])
        return comparison
