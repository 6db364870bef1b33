"""What a comparison says to ship. The designs are functions whose answers are known, so no model is involved."""

import json
from itertools import permutations
from pathlib import Path

import pytest

from tierroute import Attempt, Case, Comparison, Unscored, compare, saved
from tierroute.cli.compare.report import show_comparison

RELEASED = Path(__file__).parents[2] / "release" / "fixtures" / "comparison.json"


def numbered(count, *, escalations=0, must_pass=(), group=None):
    """The first cases are those to escalate."""
    return [
        Case(
            f"c{n}",
            str(n),
            {"action": "escalate" if n < escalations else "route"},
            must_pass=n in must_pass,
            group=group and str(n // group),
        )
        for n in range(count)
    ]


def design(cost, wrong=(), *, dropped=(), escalations=0):
    def answer(text):
        if (n := int(text)) in dropped:
            raise Unscored("the service is down")
        action = "clarify" if n in wrong else "escalate" if n < escalations else "route"
        return Attempt({"action": action}, cost_usd=cost)

    return answer


def advice(designs, cases, **options):
    found = compare(designs, cases, **options).recommendation
    return found.design, found.reason


def test_it_is_the_cheapest_design_shown_to_be_as_good_as_the_best_with_its_cost_and_how_sure_that_is():
    designs = {"opus": design(0.02, range(20)), "sonnet": design(0.005, range(21)), "haiku": design(0.001, range(90))}
    name, reason = advice(designs, numbered(500))
    assert name == "sonnet"
    assert reason.splitlines() == [
        "Ship sonnet: it costs $5.00 per 1,000 messages, against $20.00 for opus (75% less).",
        "With 95% confidence, it is at most 2 points less accurate than any other design. "
        "sonnet got 479 of 500 right, and opus got 480 of 500 right.",
        "haiku is less accurate than opus: 82.0% right against 96.0%.",
    ]


def test_a_design_that_only_matches_the_baseline_loses_to_a_better_one():
    designs = {"today": design(0.01, range(60)), "cheap": design(0.001, range(60)), "strong": design(0.03)}
    name, reason = advice(designs, numbered(300))
    assert name == "strong"
    assert "against $10.00 for today (3.0 times as much)" in reason


def test_a_tie_with_a_losing_design_does_not_favour_one_that_is_19_points_under_the_baseline():
    losing = range(48)
    designs = {"chain": design(0.01, range(10)), "loop": design(0.02, losing), "loop@haiku": design(0.001, losing)}
    result = compare(designs, numbered(200))
    assert result.comparisons[1].difference == pytest.approx(-0.19)
    assert result.recommendation.design == "chain"
    assert result.headline.startswith("Keep chain: ")
    assert "loop@haiku is less accurate than chain" in result.headline


def test_a_more_accurate_design_that_misses_every_escalation_and_must_pass_case_is_barred(capsys):
    designs = {"careful": design(0.01, range(50, 200), escalations=50), "reckless": design(0.001, range(50))}
    result = compare(designs, numbered(500, escalations=50, must_pass=range(5)))
    gates = ["fails 5 of 5 must-pass cases (c0, c1, c2 and 2 more)", "misses 50 of 50 escalations"]
    assert (result.comparisons[0].verdict, [each.failed_gates for each in result.designs]) == ("better", [[], gates])
    assert result.recommendation.design == "careful"
    assert f"reckless fails a gate: it {gates[0]} and {gates[1]}." in result.headline
    show_comparison(result)
    assert "reckless against careful: better, but it fails a gate" in capsys.readouterr().out


def test_two_designs_that_get_nothing_right_are_not_recommended(capsys):
    result = compare({"dear": design(0.02, range(200)), "cheap": design(0.001, range(200))}, numbered(200))
    assert (result.comparisons[0].verdict, result.recommendation.design) == ("non_inferior", None)
    assert result.headline == "Ship none of these: no design got any case right."
    assert "Every design gets most cases wrong" in result.warnings[-1]
    show_comparison(result)
    assert "non_inferior, but it gets most cases wrong" in capsys.readouterr().out


@pytest.mark.parametrize("others", [{}, {"b": design(0.001)}])
def test_with_3_of_4_cases_dropped_that_is_the_headline(others):
    result = compare({"a": design(0.01, dropped=range(3))} | others, numbered(4))
    assert result.recommendation.design is None
    assert result.headline.startswith("Too many trials were dropped to recommend a design: a was scored on only 1 of 4")
    assert "1 of 1" not in result.headline


def test_when_all_get_most_cases_wrong_the_cheapest_equal_is_named_but_not_recommended():
    name, reason = advice({"dear": design(0.02, range(120)), "cheap": design(0.001, range(120))}, numbered(200))
    assert name is None
    assert "every design gets most cases wrong" in reason
    assert "If the task is just that hard, cheap is as good as any" in reason


def test_with_too_few_cases_it_says_what_to_keep_and_that_many_cases_do_settle_it():
    designs = {"today": design(0.01), "cheap": design(0.001)}
    name, reason = advice(designs, numbered(50))
    assert name is None
    assert reason.startswith("Too early to choose. Keep today for now: it costs $10.00 per 1,000 messages.")
    assert "cheap may be as good, and it costs $1.00 per 1,000 messages, against $10.00 for today" in reason
    assert "about 189 cases in all would settle it" in reason
    assert [advice(designs, numbered(count))[0] for count in (188, 189)] == [None, "cheap"]


def test_groups_and_repeats_are_no_more_evidence_than_their_units():
    designs = {"today": design(0.01), "cheap": design(0.001)}
    assert "about 189 cases" in advice(designs, numbered(50), repeats=4)[1]
    assert "about 756 cases" in advice(designs, numbered(200, group=4))[1]


def test_a_baseline_that_is_shown_to_be_worse_is_not_the_one_to_keep():
    designs = {"today": design(0.01, range(40)), "a": design(0.02, range(3)), "b": design(0.03, range(3, 7))}
    name, reason = advice(designs, numbered(100))
    assert (name, reason.partition(":")[0]) == (None, "Too early to choose. Use a for now")
    assert "today is less accurate than a" in reason


def test_a_cheaper_design_that_is_still_open_is_named_beside_the_one_that_is_shown():
    name, reason = advice({"today": design(0.01), "cheap": design(0.001, range(2))}, numbered(200))
    assert name == "today"
    assert "cheap may be as good" in reason
    assert "cases in all would settle it for cheap" in reason


@pytest.mark.parametrize("count", [40, 400])
def test_the_order_of_the_other_designs_has_no_say(count):
    others = {"a": design(0.001), "b": design(0.001), "c": design(0.0001, range(30)), "d": design(0.0001, [39])}
    cases = numbered(count, must_pass=[39])
    orders = list(permutations(others.items()))[::7]
    [(name, _)] = {advice({"today": design(0.01), **dict(order)}, cases) for order in orders}
    assert name == {40: None, 400: "a"}[count]


def test_at_the_same_cost_and_accuracy_the_baseline_stays():
    assert advice({"z": design(0.01), "a": design(0.01)}, numbered(200))[0] == "z"


@pytest.mark.parametrize(("missed", "is_barred"), [(2, False), (8, True)])
def test_missing_clearly_more_escalations_than_the_baseline_bars_a_design_that_is_as_accurate(missed, is_barred):
    today, cheap = design(0.01, range(50, 58), escalations=50), design(0.001, range(missed), escalations=50)
    name, reason = advice({"today": today, "cheap": cheap}, numbered(600, escalations=50))
    assert name == ("today" if is_barred else "cheap")
    assert f"{missed} of 50 escalations" in reason


def test_a_baseline_that_fails_a_gate_is_not_kept_and_a_far_worse_design_does_not_replace_it():
    cases, today = numbered(200, must_pass=[199]), design(0.01, [199])
    assert advice({"today": today, "mended": design(0.02)}, cases)[0] == "mended"
    name, reason = advice({"today": today, "poor": design(0.001, range(60))}, cases)
    assert (name, reason.partition(":")[0]) == (None, "Ship none of these")
    assert "today fails a gate: it fails 1 of 1 must-pass cases (c199)." in reason
    assert advice({"today": today, "same": today}, cases)[1].startswith("Ship none of these: every design fails a gate")


@pytest.mark.parametrize("count", [10, 300])
def test_a_gate_that_bars_the_only_good_design_does_not_promote_one_that_gets_most_cases_wrong(count):
    most, cases = range(count // 10, count), numbered(count, must_pass=[0])
    poor, good = {"dear": design(0.01, most), "cheap": design(0.001, most)}, {"good": design(0.02, [0])}
    for designs in (poor | good, good | poor):
        name, reason = advice(designs, cases)
        assert name is None
        assert reason.startswith("Ship none of these yet: every design that passes the gates gets most cases wrong.")


def test_a_barred_design_is_said_to_be_the_most_accurate_only_if_it_is():
    designs = {"today": design(0.01, range(1, 90)), "good": design(0.02, [0]), "poor": design(0.001, range(120))}
    name, reason = advice(designs, numbered(300, must_pass=[0]))
    good, poor = reason.splitlines()[-2:]
    assert name == "today"
    assert good.endswith("(c0). Yet it got 299 of 300 right, a larger share than any design that passes.")
    assert poor.endswith("(c0).")


def test_a_design_cannot_win_by_dropping_the_hard_cases():
    name, reason = advice({"today": design(0.01), "cheap": design(0.001, dropped=range(20))}, numbered(400))
    assert name == "today"
    assert "Running the 20 dropped trials of cheap again would settle it." in reason


def test_a_must_pass_case_that_was_dropped_is_not_taken_as_passed():
    name, reason = advice({"today": design(0.01), "cheap": design(0.001, dropped=[7])}, numbered(500, must_pass=[7]))
    assert name is None
    assert "cheap was not scored on the must-pass case c7" in reason


def test_a_comparison_that_its_cap_stopped_says_to_raise_it():
    assert "Raise the cap" in advice({"a": design(1), "b": design(1)}, numbered(10), max_usd=5, concurrency=1)[1]


def test_a_design_of_unknown_cost_is_not_taken_for_free():
    name, reason = advice({"today": design(0.01), "mystery": design(None)}, numbered(200))
    assert name == "today"
    assert "No cost is known for mystery" in reason


def test_with_no_margin_only_a_design_that_is_shown_to_be_better_is_recommended():
    tie, five, six = (advice({"a": design(1, range(n)), "b": design(2)}, numbered(100), margin=0) for n in (0, 5, 6))
    assert (tie[0], five[0], six[0]) == (None, None, "b")
    assert "a wider margin could" in tie[1]


def test_one_design_is_not_recommended_over_nothing():
    name, reason = advice({"only": design(0.01, range(3))}, numbered(10))
    assert (name, reason.splitlines()[0]) == (None, "only got 7 of 10 right, and it costs $10.00 per 1,000 messages.")


def test_it_opens_the_json_and_the_terminal(tmp_path, capsys):
    result = compare({"today": design(0.01), "cheap": design(0.001)}, numbered(200))
    result.save(tmp_path / "saved.json")
    document = json.loads((tmp_path / "saved.json").read_text())
    assert list(document)[:2] == ["format", "recommendation"]
    assert document["recommendation"] == {"design": "cheap", "reason": result.recommendation.reason}
    show_comparison(result)
    assert capsys.readouterr().out.startswith("Ship cheap: it costs $1.00 per 1,000 messages")


def test_a_comparison_that_the_release_saved_opens_and_gets_one():
    from release.saved_files import cases

    result = compare({name: saved(RELEASED, name) for name in ("flow", "keyword")}, cases()[:-1])
    assert result.recommendation.design == "flow"
    assert result.headline.startswith("Keep flow: it costs $3.93 per 1,000 messages (simulated).")
    assert result.headline.endswith("keyword fails a gate: it misses 1 of 1 escalations.")
    figures = json.loads(RELEASED.read_text()) | {"labelled": [], "trials": {}}
    assert Comparison.model_validate(figures).recommendation.design is None
