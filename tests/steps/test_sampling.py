"""Edges that take a share of the runs."""

import pytest
from scipy.stats import binom
from support import Decision, ruling, scripted

from tierroute import (
    Ask,
    Case,
    Each,
    Edge,
    Function,
    Prompt,
    Ref,
    Review,
    Router,
    WorkflowError,
    compare,
    forecast,
)
from tierroute.testing import Simulator


def noted(name, **options):
    return Function(name, lambda ctx: "done", **options)


def is_likely(count, runs, share):
    low, high = binom.interval(0.999, runs, share)
    return low <= count <= high


def reviewed(rate, **options):
    """A router whose reviewer always upholds, and its simulator."""
    sim = Simulator(respond=lambda request: ruling("upheld") if "opus" in request.model else "An answer.")
    steps = Prompt("answer", model="haiku", next=Edge("review", sample=rate)), Review("review")
    return Router(*steps, client=sim.async_client(), **options), sim


@pytest.mark.parametrize("pattern", ["{}", "ticket-{}00"])
def test_the_share_is_fair_whatever_the_ids_and_two_edges_draw_apart(pattern):
    router = Router(
        noted("a", next=[Edge("x", sample=0.3), "b"]),
        noted("x", next="b"),
        noted("b", next=Edge("y", sample=0.5)),
        noted("y"),
    )
    paths = [router.run("The same.", run_id=pattern.format(number)).path for number in range(600)]
    assert is_likely(sum("x" in path for path in paths), 600, 0.3)
    assert is_likely(sum("y" in path for path in paths), 600, 0.5)
    assert is_likely(sum("x" in path and "y" in path for path in paths), 600, 0.15)


def test_an_id_draws_the_same_in_another_store_with_another_message_and_in_a_fork():
    first, second = (Router(noted("a", next=Edge("x", sample=0.5)), noted("x")) for _ in range(2))
    paths = [first.run("One.", run_id=f"r{number}").path for number in range(30)]
    assert {len(path) for path in paths} == {1, 2}
    assert [second.run(f"Other {number}.", run_id=f"r{number}").path for number in range(30)] == paths
    assert [first.fork(f"r{number}", at="a").path for number in range(30)] == paths


def test_only_runs_that_match_are_drawn_and_the_reason_is_given():
    def router(rate):
        return Router(
            Function("a", lambda ctx: ctx.message, next=Edge("x", when={"output": "yes"}, sample=rate)), noted("x")
        )

    assert router(1).run("yes").edges[0].why == 'output is "yes" and the run is in the 100% sample'
    assert router(1).run("no").path == ["a"]
    assert router(0).run("yes").edges[0].why == "not x, as the run is not in its 0% sample"


def test_a_run_is_drawn_once_however_many_visits_and_items_it_has():
    cycle = Router(
        noted("a", next=[Edge("x", sample=0.5), "b"]), noted("x", next="b"), noted("b", next=Edge("a", max_visits=3))
    )
    assert {cycle.run("Go.", run_id=f"r{number}").path.count("x") for number in range(20)} == {0, 4}
    inner = Router(noted("a", next=Edge("x", sample=0.5)), Function("x", lambda ctx: "drawn"))
    items = Router(Function("list", lambda ctx: [1, 2, 3], next="each"), Each("each", over=Ref("list"), run=inner))
    assert {items.run("Go.", run_id=f"r{number}").unwrap().count("drawn") for number in range(20)} == {0, 3}


@pytest.mark.parametrize(("before", "after", "visits"), [(1, 0, 2), (0, 1, 0)])
def test_a_paused_run_goes_on_at_another_rate_and_keeps_its_draw(before, after, visits):
    def steps(rate):
        first = noted("a", next=[Edge("x", sample=rate), Edge("ask", max_visits=1)])
        return [first, noted("x", next=Edge("ask", max_visits=1)), Ask("ask", question="More?", next="a")]

    router = Router(*steps(before))
    paused = router.run("Go.")
    assert router.with_options(steps=steps(after)).resume(paused.run_id, reply="Yes.").path.count("x") == visits


@pytest.mark.parametrize("rate", [2, -0.1, float("nan"), True, "2%"])
def test_a_rate_is_a_number_from_0_to_1(rate):
    with pytest.raises(WorkflowError, match="sample"):
        Edge("review", sample=rate)


def test_a_workflow_file_samples_and_its_diagram_shows_both_ways(tmp_path):
    (flow := tmp_path / "flow.yaml").write_text(
        "version: 1\nsteps:\n- {name: a, kind: prompt, next: [{to: b, sample: 0.02}]}\n- {name: b, kind: review}\n"
    )
    diagram = Router.from_file(flow, client=Simulator().async_client()).mermaid()
    assert 's0 -->|"(sample 2%)"| s1' in diagram
    assert "s0 --> result" in diagram


def test_checks_know_that_a_sampled_edge_may_be_passed_over():
    with pytest.raises(WorkflowError, match="never taken"):
        Router(noted("a", next=["b", Edge("x", sample=0.5)]), noted("b"), noted("x"))
    with pytest.raises(WorkflowError, match="has no bound"):
        Router(noted("a", next=Edge("a", sample=0.5)))
    with pytest.raises(WorkflowError, match="it ends the run with"):
        scripted([Prompt("a", next=Edge("b", sample=0.5)), Prompt("b", output=Decision)], output=Decision)


def test_a_draft_is_streamed_and_withdrawn_if_its_review_replaces_it():
    steps = [Prompt("answer", next=Edge("review", sample=1)), Review("review")]
    router, _ = scripted(steps, "Wrong.", ruling("replaced", "Right."))
    events = list(router.stream("Go."))
    assert "".join(event.text for event in events if event.type == "text_delta") == "Wrong."
    assert [event.step for event in events if event.type == "text_withdrawn"] == ["answer"]
    assert events[-1].output == "Right."


def forecast_of(router, **options):
    return forecast(router, ["Go."], encoding="cl100k_base_offline", **options)


def visits(router, **options):
    return {step.step: step.visits_per_message for step in forecast_of(router, **options).steps}


def test_a_forecast_takes_the_rate_of_the_runs_that_reach_the_edge():
    assert visits(reviewed(0.02)[0])["review"] == pytest.approx(0.02)
    assert visits(reviewed(0.02)[0], shares={"answer": {"review": 0.3}})["review"] == pytest.approx(0.3)
    edges = [Edge("big", when={"output": "?"}), Edge("review", sample=0.1)]
    router, _ = scripted([Prompt("answer", next=edges), Prompt("big"), Review("review")])
    assert visits(router, shares={"answer": {"big": 0.2}}) == pytest.approx({"answer": 1, "big": 0.2, "review": 0.08})
    assert visits(router, shares=forecast_of(router).assumptions.shares) == pytest.approx(visits(router))


def test_a_forecast_reviews_again_what_a_sampled_review_sends_back():
    router, _ = scripted([Prompt("answer", next=Edge("review", sample=0.1)), Review("review", send_back="answer")])
    assert visits(router, shares={"review": {"answer": 0.5}}) == pytest.approx({"answer": 1.05, "review": 0.15})


@pytest.mark.parametrize("earlier", [{}, {"earlier": ["Hello."]}])
def test_a_comparison_samples_the_same_trials_in_each_design_and_replays_them(tmp_path, earlier):
    cases = [
        Case(id=f"c{number}", text=f"Case {number}.", expected={"output": "An answer."}, **earlier)
        for number in range(12)
    ]
    (one, sim), (other, other_sim) = reviewed(0.5), reviewed(0.5, name="other")
    compare({"one": one, "other": other}, cases, max_usd=50, record=tmp_path / "tape")
    drawn, drawn_too = (sorted(r.text for r in each.requests if "opus" in r.model) for each in (sim, other_sim))
    assert 0 < len(drawn) < len(sim.requests) - len(drawn)
    assert drawn == drawn_too
    # Another rate is another design, so its trials are run again, from the recorded replies.
    again, unused = reviewed(0.5000001)
    compare({"one": again, "other": other}, cases, max_usd=50, replay=tmp_path / "tape")
    assert not unused.requests
