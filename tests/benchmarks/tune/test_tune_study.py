"""The study of planted designs: a few of its draws, and that its arithmetic agrees with the simulator."""

import pytest
from planted_workflows import Planted, Shape
from tune_study import REPORTED, draw, draws, searched

from tierroute import tune


def test_the_search_ends_near_the_planted_design():
    found = [each for shape in REPORTED.values() for each in draws(shape, range(500, 504), 600, 0.05)]
    assert sum(each.is_near_best for each in found) >= 0.9 * len(found)
    assert not any(each.is_past_margin for each in found)
    assert max(each.of_grid for each in found) <= 0.25


def test_batches_take_far_fewer_rounds():
    planted = Planted(Shape((4,), either=1), 500, cases=600, margin=0.05)
    one_by_one, in_batches = draw(planted), draw(planted, in_batches=True)
    assert in_batches.is_near_best
    assert in_batches.rounds < 0.7 * one_by_one.rounds


@pytest.mark.parametrize("seed", [500, 501])
def test_the_simulator_and_the_arithmetic_agree(seed):
    planted = Planted(Shape((3,), either=1, free_text=seed % 2 == 1), seed, cases=48, margin=0.2)
    finding, evaluator = searched(planted)
    router, simulator = planted.simulated()
    tuning = tune(router, planted.cases, max_usd=1e6, margin=planted.margin)
    assert (tuning.answer, tuning.designs_tried) == (finding.answer, len(finding.tried))
    assert [str(each) for each in tuning.finalist.values()] == [str(each) for each in finding.finalist]
    assert tuning.interval == finding.comparison.comparisons[0].interval
    assert float(simulator.bill) == pytest.approx(evaluator.spent_usd)
