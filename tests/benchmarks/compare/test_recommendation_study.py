"""A quick, seeded form of the study of how often a recommendation is wrong."""

import numpy as np
import pytest
from recommendation_study import JUST_PAST, WITH_AN_EQUAL, study

from tierroute import Attempt, Case, Unscored, compare
from tierroute.benchmarks.statistics.selection import Scores


@pytest.mark.parametrize(
    ("world", "cases"),
    [
        ("One design", 1000),
        ("One, which never wins a case", 200),
        ("Nine, which never win a case", 1000),
        ("Nine, rare disagreement", 1000),
        ("Four, with repeats", 200),
        ("One, in groups that fail whole", 1000),
        ("Four, which drop half their mistakes", 1000),
        ("One, margin 0.1", 30),
    ],
)
def test_a_design_past_the_margin_is_recommended_in_at_most_5_percent_of_draws(world, cases):
    found = study(JUST_PAST[world], cases, 300)
    assert found["wrong"] <= 0.05
    assert found["none"] < 0.7  # Saying nothing would never be wrong.


def test_the_study_would_catch_a_choice_that_ignored_how_many_designs_were_tried(monkeypatch):
    monkeypatch.setattr(Scores, "confidence", 0.95)
    assert study(JUST_PAST["Nine, which never win a case"], 1000, 300)["wrong"] > 0.05


def test_a_cheaper_design_that_is_truly_equal_is_found_given_the_cases():
    assert study(WITH_AN_EQUAL["Two equal, 2% disagree"], 1000, 200)["found"] > 0.9


def playing(scores, index):
    def answer(text):
        if not scores.scored[index, int(text)]:
            raise Unscored("dropped")
        return Attempt({"right": bool(scores.right[index, int(text)])}, cost_usd=index + 1)

    return answer


def test_compare_makes_the_choices_that_the_study_counts():
    world = WITH_AN_EQUAL["Two equal, in groups"]._replace(behind=(0.1, 0.05, 0), margin=0.2, drops=0.1)
    rng, chosen = np.random.default_rng(0), set()
    for _ in range(8):
        scores = world.draw(rng, 150)
        cases = [Case(str(n), str(n), {"right": True}, group=f"g{unit}") for n, unit in enumerate(scores.unit)]
        result = compare({str(index): playing(scores, index) for index in (2, 0, 1)}, cases, margin=world.margin)
        assert str(result.recommendation.design) == str(scores.first_as_good(range(3), range(3)))
        chosen.add(result.recommendation.design)
    assert len(chosen) > 1
