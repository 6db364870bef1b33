"""A quick version of the study of the audit's alarms."""

import numpy as np
import pytest
from audit_study import false_alarms, interval_misses, reviews_until_alarm, runs_until_shift

from tierroute.benchmarks.statistics.sequential import has_risen


def test_all_alarms_together_are_false_in_under_5_percent_of_100_looks():
    *_, either = false_alarms(200, edges=3)
    assert either < 0.05


@pytest.mark.parametrize(("good", "within"), [(0, 300), (5000, 500)])
def test_a_rise_from_2_to_8_percent_is_caught_even_after_a_long_good_stretch(good, within):
    assert np.mean(reviews_until_alarm(200, good=good, limit=0.02) <= within) >= 0.9


def test_a_shift_is_caught_only_if_it_passes_the_tolerance():
    assert (runs_until_shift(30, before=0.1, after=0.3) <= 1000).all()
    assert np.isinf(runs_until_shift(30, before=0.1, after=0.15)).all()


@pytest.mark.parametrize("rates", [[0.02], [0.5], [0.02, 0.08]])
def test_the_interval_holds_at_every_look(rates):
    assert interval_misses(500, rates=rates) < 0.05


def test_the_chance_of_a_false_alarm_is_within_its_bound_when_summed_over_every_sequence():
    sequences = (np.arange(2**14)[:, None] >> np.arange(14)) & 1
    chances = np.where(sequences, 0.05, 0.95).prod(axis=1)
    assert 0 < chances[has_risen(sequences, 0.05, 0.04).any(axis=1)].sum() <= 0.04
