"""The way that a run took, in the form that is listed with it, so that an audit needs no journal read."""

from collections.abc import Iterator

from tierroute.schemas.journal import Draw, StepFinished
from tierroute.schemas.labels import without_items
from tierroute.schemas.runs import Hop, RunRoute, SampleLine, SampleOutcome
from tierroute.steps.state.run_state import RunState

_WORST_FIRST: tuple[SampleOutcome, ...] = (
    "overturned",
    "failed",
    "open",
    "fallback_overturned",
    "fallback_upheld",
    "upheld",
    "not_drawn",
)


def route_of(run: RunState) -> RunRoute:
    """Each edge is in it once, however many visits, items or subagents took it: the run is the unit of evidence."""
    hops: dict[Hop, None] = {}
    samples: dict[tuple[str, int], SampleLine] = {}
    agents = [run]
    for agent in agents:
        agents += [subagent for _, subagent in agent.subagents]
        prefix = without_items(agent.prefix)
        hops |= dict.fromkeys(_hops(agent, prefix))
        for edge, line in _samples(agent, prefix):
            known = samples.setdefault((line.step, edge), line)
            samples[line.step, edge] = min(known, line, key=lambda each: _WORST_FIRST.index(each.outcome))
    return RunRoute([*hops], [*samples.values()])


def _hops(agent: RunState, prefix: str) -> Iterator[Hop]:
    """A run that is drawn counts as going where it would have, so that a new rate is no shift in traffic."""
    for done in agent.finished:
        draw = done.draws[-1] if done.draws and done.draws[-1].taken else None
        to = draw.otherwise if draw else done.to
        yield Hop(prefix + done.step, to and prefix + to, done.error is not None)
        if draw:
            return
    if agent.visit_is_open and agent.stopped and agent.stopped.error:
        yield Hop(prefix + agent.visit.step, None, True)


def _samples(agent: RunState, prefix: str) -> Iterator[tuple[int, SampleLine]]:
    """Only an edge's first review counts. A draft that follows a review's feedback is like no unreviewed one."""
    seen = set()
    for number, done in enumerate(agent.finished):
        for draw in done.draws:
            if draw.to_review and (done.step, draw.edge) not in seen:
                seen.add((done.step, draw.edge))
                outcome = _outcome(agent, draw, next(iter(agent.finished[number + 1 :]), None))
                yield draw.edge, SampleLine(prefix + done.step, prefix + draw.to, draw.when, draw.rate, outcome)


def _outcome(agent: RunState, draw: Draw, review: StepFinished | None) -> SampleOutcome:
    if not draw.taken:
        return "not_drawn"
    if review is None:
        has_failed = any(each.stopped and not each.stopped.pending for each in agent.lineage)
        return "failed" if has_failed else "open"
    if (judgement := review.judgement) is None:
        return "failed"
    if judgement.by_fallback:
        return "fallback_upheld" if judgement.verdict == "upheld" else "fallback_overturned"
    return "upheld" if judgement.verdict == "upheld" else "overturned"
