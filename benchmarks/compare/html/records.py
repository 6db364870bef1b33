"""One case in full, as the page shows it. Values become text here, since JavaScript would round large numbers."""

import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from tierroute.benchmarks.cases.case import Case, said_before, sent_in_place
from tierroute.benchmarks.cases.matching import value_at
from tierroute.benchmarks.compare.html import words
from tierroute.benchmarks.compare.html.kinds import wrong_fields
from tierroute.benchmarks.compare.results.transcript import Event, unpacked
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.pages.formatting import seconds, usd
from tierroute.steps.outputs.output_type import WHOLE


class Entry(NamedTuple):
    """A case, with each design's repeats of it."""

    case: Case
    trials: list[Sequence[Trial]]
    reference: Any = None

    @property
    def has_mistake(self) -> bool:
        return any(trial.outcome != "correct" for trials in self.trials for trial in trials)


class ShownField(NamedTuple):
    """One value of an output."""

    path: str
    text: str
    is_wrong: bool = False


def record_of(entry: Entry) -> dict[str, Any]:
    case = entry.case
    return {
        "id": case.id,
        "group": case.group,
        "mustPass": case.must_pass,
        "before": said_before(case),
        "isHistory": bool(case.history),
        "text": case.text,
        "sent": sent_in_place(case),
        "replies": list(case.replies),
        "reference": None if entry.reference is None else _text(entry.reference),
        "expected": [ShownField(path, _text(value)) for path, value in case.expected.items()],
        "trials": [[_trial(trial, case) for trial in trials] for trials in entry.trials],
    }


def _trial(trial: Trial, case: Case) -> dict[str, Any]:
    cost = "" if trial.cost_usd is None else usd(trial.cost_usd)
    time = seconds(trial.seconds) if trial.seconds and not trial.batched else ""
    return {
        "outcome": trial.outcome,
        "ending": _ending(trial),
        "reason": trial.reason,
        "judge": trial.judge.reason if trial.judge and trial.judge.passed is not None else None,
        "fields": _fields(trial, case) if trial.subtype == "success" else [],
        "about": " · ".join(filter(None, (" → ".join(map(words.model, trial.cost_by_model)), cost, time))),
        "events": _said_once(unpacked(trial.transcript)) if trial.transcript else [],
        "timeline": "" if trial.transcript else trial.timeline,
    }


def _ending(trial: Trial) -> str:
    if trial.outcome == "dropped":
        return f"Left out: {words.cause(trial.drop_cause)}"
    return "" if trial.subtype == "success" else f"No answer: {words.cause(trial.subtype)}"


def _fields(trial: Trial, case: Case) -> list[ShownField]:
    """The expected fields first, in their order, and then the rest of the output."""
    output, wrong = trial.output, wrong_fields(trial, case)
    scored = [ShownField(path, _text(value_at(output, path)), path in wrong) for path in case.expected]
    if not (isinstance(output, dict) and output):
        return scored if scored and output != {} else [*scored, ShownField(WHOLE, _text(output))]
    if WHOLE in case.expected and len(output) == 1:
        return scored
    return [*scored, *_other_fields(output, {path.casefold() for path in case.expected})]


def _other_fields(output: dict[str, Any], shown: set[str], prefix: str = "") -> Iterator[ShownField]:
    for name, value in output.items():
        # A dot in a path means nesting, so a name with a dot in it is never the field that was expected.
        if (path := f"{prefix}{name}").casefold() in shown and "." not in name:
            continue
        if isinstance(value, dict) and value:
            yield from _other_fields(value, shown, f"{path}.")
        else:
            yield ShownField(path, _text(value))


def _text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)


def _said_once(events: list[Event]) -> list[Event]:
    """A reply that became its step's output is shown as the output."""
    return [
        event._replace(text="") if event.kind == "model" and after and _is_output_of(after, event) else event
        for event, after in zip_longest(events, events[1:])
    ]


def _is_output_of(event: Event, reply: Event) -> bool:
    return event.kind == "output" and "".join(event.text.split()) == "".join(reply.text.split())
