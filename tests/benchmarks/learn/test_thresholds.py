"""Thresholds with a guarantee, from Python and from the command line."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import binom

from tierroute import InputError, find_threshold
from tierroute.benchmarks.threshold.api import likeliest_start, threshold_from
from tierroute.cli import main

DRAWS = 500
MOST_FAILURES = binom.ppf(0.99, DRAWS, 0.05)
LEVELS = 2_000
SCORES = (np.arange(LEVELS) + 0.5) / LEVELS

# The chance of a wrong answer at each score, so that the true risk of any threshold is known.
TRAFFIC = {
    "a useful score": 0.4 * (1 - SCORES) ** 2,
    "a useless score, just over the limit": np.full(LEVELS, 0.0501),
    "mistakes at the very top too": np.where(SCORES > 0.95, 0.15, 0.3 * (1 - SCORES) ** 2),
    "a risk that keeps crossing the limit": 0.05 + 0.045 * np.sin(60 * SCORES),
}


def true_risks(found, scores, chances):
    accepted = scores >= found.threshold
    return {"max_error": chances[accepted].mean(), "max_missed": chances[accepted].sum() / chances.sum()}


@pytest.mark.parametrize(
    ("traffic", "limit", "decimals", "group_size"),
    [
        *((traffic, "max_error", 6, 1) for traffic in TRAFFIC),
        ("a useful score", "max_error", 1, 1),
        ("a useful score", "max_error", 6, 3),
        ("a useful score", "max_missed", 6, 1),
        ("a useful score", "max_missed", 2, 3),
    ],
)
def test_over_500_draws_the_guarantee_fails_at_most_5_percent_of_the_time(traffic, limit, decimals, group_size):
    scores, chances, rng = SCORES.round(decimals), TRAFFIC[traffic], np.random.default_rng(0)
    failures = thresholds = 0
    for _ in range(DRAWS):
        drawn = rng.integers(LEVELS, size=600)
        correct = rng.random(600) >= chances[drawn]
        columns = [each.repeat(group_size).tolist() for each in (scores[drawn], correct, np.arange(600))]
        found = find_threshold(columns[0], columns[1], groups=columns[2], **{limit: 0.05})
        if found.threshold is not None:
            thresholds += 1
            failures += true_risks(found, scores, chances)[limit] > 0.05
    assert failures <= MOST_FAILURES
    assert traffic != "a useful score" or thresholds > 0.8 * DRAWS


@pytest.mark.parametrize("traffic", TRAFFIC)
def test_the_guarantee_stands_when_other_cases_choose_the_start(traffic):
    chances, rng = TRAFFIC[traffic], np.random.default_rng(0)
    failures = thresholds = 0
    for _ in range(DRAWS):
        others, drawn = np.sort(rng.integers(LEVELS, size=(2, 300)))[:, ::-1]
        start = likeliest_start((rng.random(300) < chances[others]).tolist(), 300, 0.05)
        correct = rng.random(300) >= chances[drawn]
        found = threshold_from(start, SCORES[drawn].tolist(), correct.tolist(), [*range(300)], 0.05)
        if found.threshold is not None:
            thresholds += 1
            failures += true_risks(found, SCORES, chances)["max_error"] > 0.05
    assert failures <= MOST_FAILURES
    assert traffic != "a useful score" or thresholds > 0.5 * DRAWS


def test_a_limit_of_one_percent_takes_299_cases_with_no_miss():
    assert find_threshold(range(299), [True] * 299, max_error=0.01).coverage == 1
    short = find_threshold(range(298), [True] * 298, max_error=0.01)
    assert (short.threshold, short.needed, short.coverage) == (None, 299, 0)
    assert "takes 299 independent cases and no miss, and there are 298" in short.reason


def test_missed_escalations_take_299_wrong_cases():
    found = find_threshold(range(399), [False] * 299 + [True] * 100, max_missed=0.01)
    assert (found.threshold, found.missed, found.evidence) == (299, 0, 299)
    assert "with a wrong answer" in find_threshold(range(398), [False] * 298 + [True] * 100, max_missed=0.01).reason


def test_the_threshold_is_the_loosest_that_passes_the_exact_test():
    found = find_threshold(range(2000), [score >= 1000 for score in range(2000)], max_error=0.05)
    wrong = 1000 - int(found.threshold)
    # Three of the four starts lie among the right answers.
    assert binom.cdf(wrong, 1000 + wrong, 0.05) <= 0.0375 < binom.cdf(wrong + 1, 1001 + wrong, 0.05)


def test_a_few_mistakes_with_top_scores_do_not_end_the_search():
    assert find_threshold(range(2000), [score < 1995 for score in range(2000)], max_error=0.02).coverage == 1


def test_tied_scores_are_accepted_together():
    found = find_threshold([1] * 100 + [0.5] * 100, [True] * 150 + [False] * 50, max_error=0.05)
    assert (found.threshold, found.coverage) == (1, 0.5)


def test_a_group_is_one_piece_of_evidence():
    found = find_threshold(range(600), [True] * 600, groups=[n // 10 for n in range(600)], max_error=0.01)
    assert (found.threshold, found.evidence) == (None, 60)


def test_one_large_group_of_mistakes_is_not_hidden():
    found = find_threshold([1] * 700, [True] * 500 + [False] * 200, groups=[None] * 500 + ["a"] * 200, max_error=0.05)
    assert found.threshold is None


def test_low_scores_can_be_the_accepted_ones_and_a_missing_score_never_is():
    found = find_threshold([0.1] * 100 + [0.9, None] * 50, [True] * 100 + [False] * 100, max_error=0.05, accept="low")
    assert (found.comparison, found.threshold, found.coverage) == ("le", 0.1, 0.5)


@pytest.mark.parametrize(
    ("scores", "correct", "options", "problem"),
    [
        ([1], [True], {}, "give one limit"),
        ([1], [True], {"max_error": 0.1, "max_missed": 0.1}, "give one limit"),
        ([1], [True], {"max_error": 2}, "such as 0.02 for 2%"),
        ([1], [], {"max_error": 0.1}, "correct has 0 values"),
        ([float("nan")], [True], {"max_error": 0.1}, "finite number"),
        ([1], ["no"], {"max_error": 0.1}, "True or False"),
    ],
)
def test_bad_arguments_are_named(scores, correct, options, problem):
    with pytest.raises(InputError, match=problem):
        find_threshold(scores, correct, **options)


def command(tmp_path, name, text, *flags):
    (tmp_path / name).write_text(text)
    return CliRunner().invoke(main, ["threshold", str(tmp_path / name), "--max-error", "0.05", *flags])


def test_the_command_prints_the_edge_and_the_caveat(tmp_path):
    done = command(tmp_path, "a.csv", "Score;Correct\n" + "0,9;WAHR\n" * 80 + "0,4;FALSCH\n" * 20)
    assert done.exit_code == 0
    assert "when: {score: {ge: 0.9}}" in done.stdout
    assert "only for traffic like the calibration cases" in done.stdout


def test_the_command_reads_an_outcome_table_by_dotted_paths(tmp_path):
    lines = (json.dumps({"group": n // 2, "tiers": {"h-4.5": {"p": 0.9, "correct": True}}}) for n in range(100))
    columns = ["--score-column", "tiers.h-4.5.p", "--correct-column", "tiers.h-4.5.correct"]
    done = command(tmp_path, "a.jsonl", "\n".join(lines), *columns, "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["threshold"], found["evidence"], found["needed"]) == (1, None, 50, 59)


@pytest.mark.parametrize(
    ("row", "problem"),
    [("93%,yes", "plain number"), ('"1,234",yes', "two ways"), ("0.5,", "is empty"), ("0.5,x", "write yes or no")],
)
def test_an_unclear_cell_is_refused_with_its_line(tmp_path, row, problem):
    done = command(tmp_path, "a.csv", f"score,correct\n{row}\n")
    assert done.exit_code == 2
    assert "line 2" in done.stderr
    assert problem in done.stderr


def test_the_printed_edge_tests_the_column_that_was_named(tmp_path):
    done = command(tmp_path, "a.csv", "confidence,correct\n" + "0.9,yes\n" * 80, "--score-column", "confidence")
    assert "when: {confidence: {ge: 0.9}}" in done.stdout


@pytest.mark.parametrize("simulated", [False, True])
def test_a_threshold_from_simulated_outcomes_says_so(tmp_path, simulated):
    lines = (json.dumps({"score": 0.9, "correct": True, "simulated": simulated}) + "\n") * 80
    assert ("SIMULATED" in command(tmp_path, "a.jsonl", lines).stdout) is simulated
    assert json.loads(command(tmp_path, "a.jsonl", lines, "--json").stdout)["simulated"] is simulated
