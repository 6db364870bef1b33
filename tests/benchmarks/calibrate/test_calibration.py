"""`calibrate`: what it chooses, and that its figures are held out."""

import random
import sys

import numpy as np
import pandas as pd
import pytest
from outcome_tables import HAIKU, OPUS, SONNET, saved, table

from tierroute.benchmarks.calibrate.api import calibrate
from tierroute.schemas.errors import InputError


def without_costs(lines):
    for line in lines:
        for outcome in line["tiers"].values():
            outcome["cost_usd"] = None
    return lines


def test_a_cascade_on_real_claude_outcomes_is_60_percent_cheaper_than_opus_within_a_point(recorded):
    result = calibrate(recorded("mbpp_claude.jsonl"))
    assert (result.kind, result.reference.model) == ("cascade", OPUS)
    assert result.saved >= 0.60
    assert result.accuracy >= result.reference.accuracy - 0.01


def test_the_text_alone_recovers_the_gap_on_routellms_mmlu(recorded):
    result = calibrate(recorded("routellm_mmlu.jsonl"), signals=["text"])
    assert result.apgr >= 0.67
    assert (result.kind, result.cost_unit, result.target_met) == ("text", "strong_share", True)


def test_real_texts_shuffled_against_their_outcomes_show_no_gain(recorded):
    lines = recorded("routellm_mmlu.jsonl")[::3]
    texts = random.Random(0).sample([line["text"] for line in lines], len(lines))
    result = calibrate([line | {"text": text} for line, text in zip(lines, texts, strict=True)], signals=["text"])
    assert result.gap.interval[0] < 0.5 < result.gap.interval[1]
    assert (result.kind, result.saved) == ("single", 0)


@pytest.mark.parametrize(
    ("signal", "kind"),
    [("check", "cascade"), ("score", "cascade"), ("answer", "cascade"), ("category", "category"), ("text", "text")],
)
def test_each_signal_is_found_and_beats_a_random_mix(signal, kind):
    result = calibrate(table(signal))
    assert (result.kind, result.signals, result.gap.signal) == (kind, [signal], signal)
    assert result.saved_interval[0] > 0.4
    assert result.difference >= -0.01
    assert result.mix.gain_interval[0] > 0
    assert result.apgr > 0.8


def test_a_signal_that_is_left_out_is_not_used():
    result = calibrate(table("category"), signals=["text", "check"])
    assert (result.policy, result.signals, result.apgr) == (f"{OPUS} alone", [], None)


def test_routing_by_category_says_what_it_assumes():
    result = calibrate(table("category"))
    assert result.rule == {"routes": {HAIKU: ("billing", "returns", "shipping")}, "default": OPUS}
    assert any("--without category" in warning for warning in result.warnings)


@pytest.mark.parametrize("seed", range(5))
def test_signals_that_are_noise_get_one_model(seed):
    lines, draw = table(seed=seed), random.Random(-seed - 100)
    for line in lines:
        line["category"] = f"c{draw.randrange(40)}"
        line["tiers"][HAIKU]["score"] = draw.random()
    result = calibrate(lines, max_loss=0.1)
    assert result.headline.startswith(f"Use one model: {OPUS} alone")
    assert (result.saved, result.difference) == (0, 0)


def test_a_cheap_model_that_is_as_good_is_recommended_alone():
    lines = table("check")
    for line in lines:
        line["tiers"][HAIKU]["correct"] = line["tiers"][OPUS]["correct"]
    assert calibrate(lines).rule == {"model": HAIKU}


@pytest.mark.parametrize(("cases", "model"), [(200, OPUS), (8000, HAIKU)])
def test_a_loss_just_inside_the_limit_is_accepted_only_with_a_standard_error_to_spare(cases, model):
    lines = [
        {"tiers": {HAIKU: {"correct": n % 25 > 0, "cost_usd": 1}, OPUS: {"correct": True, "cost_usd": 5}}}
        for n in range(cases)
    ]
    assert calibrate(lines, max_loss=0.05).rule == {"model": model}


def test_what_only_tells_groups_apart_shows_no_gain_once_they_are_kept_together():
    lines = [
        line | {"id": f"{line['id']}#{repeat}", "category": line["id"]}
        for line in table(cases=100)
        for repeat in range(10)
    ]
    leaking, grouped = calibrate(lines), calibrate([line | {"group": line["category"]} for line in lines])
    assert (leaking.kind, grouped.kind, grouped.units) == ("category", "single", 100)
    assert grouped.apgr == pytest.approx(0.5)
    assert grouped.interval[0] < leaking.reference.interval[0]


def test_a_target_for_cost_gets_the_most_accuracy_within_it():
    tight, loose = (calibrate(table("score"), max_cost=limit) for limit in (0.0015, 0.003))
    assert (tight.cost <= 0.0015, tight.target_met, loose.cost <= 0.003) == (True, True, True)
    assert tight.models[0].accuracy < tight.accuracy < loose.accuracy


def test_a_cost_that_nothing_meets_is_reported_as_missed():
    result = calibrate(table("score"), max_cost=0.0001)
    assert (result.rule, result.target_met) == ({"model": HAIKU}, False)
    assert "the target was missed" in result.warnings[0]


def test_apgr_and_cpt_are_those_worked_out_by_hand():
    # The check fails on 40% of the cases, which hold all of the gap: the area is 0.4 / 2 + 0.6.
    lines = [
        {"tiers": {"strong": {"correct": True}, "weak": {"correct": n % 5 > 0, "check_passed": n % 5 > 1}}}
        for n in range(200)
    ]
    result = calibrate(lines)
    assert (result.apgr, result.gap.cpt_50, result.gap.cpt_80) == pytest.approx((0.8, 0.2, 0.32))
    assert (result.cost_unit, result.cost, result.saved) == ("strong_share", 0.4, 0.6)


def test_without_costs_the_weakest_and_the_strongest_model_are_used():
    result = calibrate(without_costs(table("check", models=(OPUS, HAIKU, SONNET))))
    assert [each.model for each in result.models] == [HAIKU, OPUS]
    assert SONNET in result.warnings[0]


@pytest.mark.parametrize(("cases", "max_loss", "needed"), [(12, 0.1, 30), (12, None, 100), (60, None, 100)])
def test_too_few_cases_get_no_routing_and_are_told_how_many_it_takes(cases, max_loss, needed):
    result = calibrate(table("check", cases=cases), max_loss=max_loss)
    assert (result.enough_data, result.kind) == (False, "single")
    assert "too few" in result.headline
    assert f"at least {needed} cases" in result.headline


def test_the_order_of_the_lines_does_not_matter():
    lines = table("score")
    forwards, backwards = calibrate(lines), calibrate(reversed(lines))
    assert (forwards.policy, forwards.accuracy) == (backwards.policy, backwards.accuracy)


def test_without_scikit_learn_the_text_router_is_skipped_and_that_is_said(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    result = calibrate(table("text"))
    assert result.signals == []
    assert "pip install 'tierroute[learn]'" in result.warnings[0]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda line: line["tiers"].pop(OPUS), f"no outcome for '{OPUS}'"),
        (lambda line: line["tiers"].update({OPUS: None}), f"no outcome for '{OPUS}'"),
        (lambda line: line["tiers"][OPUS].update(correct="maybe"), "correct: Input should be a valid boolean"),
        (lambda line: line["tiers"][OPUS].update(cost_usd=-1), "cost_usd: Input should be greater"),
        (lambda line: line["tiers"][OPUS].update(cost_usd=float("inf")), "cost_usd: Input should be a finite"),
        (lambda line: line["tiers"][OPUS].update(cost_usd=None), "has no cost_usd"),
        (lambda line: line["tiers"][HAIKU].pop("check_passed"), "has no check_passed"),
        (lambda line: line.update(id="case-0"), "'case-0' is also at .*line 1"),
        (lambda line: line.update(tiers=[]), "tiers: Input should be a valid dictionary"),
        (lambda line: line.pop("tiers"), "tiers"),
    ],
)
def test_a_bad_line_is_named(tmp_path, spoil, complaint):
    lines = table("check", cases=5)
    spoil(lines[2])
    with pytest.raises(InputError, match=f"line 3.*{complaint}"):
        calibrate(saved(lines, tmp_path / "outcomes.jsonl"))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_loss": 1}, "0.01 for one point"),
        ({"max_loss": 0.01, "max_cost": 1}, "not both"),
        ({"max_cost": float("nan")}, "from 0 up"),
        ({"models": [HAIKU]}, "two models or more"),
        ({"models": ["claude-opus"]}, "no model 'claude-opus'"),
        ({"signals": ["txt"]}, "no signal 'txt'"),
    ],
)
def test_bad_options_are_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        calibrate(table(cases=5), **options)


@pytest.mark.parametrize("grouped", [False, True])
def test_copies_of_a_text_outside_its_group_are_pointed_out(grouped):
    lines = [line | {"group": line["id"]} for line in table("text", cases=40)]
    copies = [line | {"id": None, "group": line["group"] if grouped else None} for line in lines[:5]]
    warnings = calibrate(lines + copies, max_loss=0.1).warnings
    assert any(each.startswith("10 of 45 cases have the same text") for each in warnings) is not grouped


def test_models_can_be_named_by_their_aliases():
    lines = table("check", models=(HAIKU, SONNET, OPUS))
    for line in lines:
        line["tiers"] = {f"claude-{name.split('-')[1]}-5-5": outcome for name, outcome in line["tiers"].items()}
    named = calibrate(lines, models=["haiku", "opus"]).models
    assert {each.model for each in named} == {"claude-haiku-5-5", "claude-opus-5-5"}


@pytest.mark.parametrize("gap", [np.nan, pd.NA])
def test_a_table_that_went_through_pandas_gives_what_the_plain_one_does(tmp_path, gap):
    """Its gaps are not one more group, category or answer, and its whole numbers are not 3.0."""
    plain, framed = table("score", cases=120), []
    for n, line in enumerate(plain):
        line |= {"group": n // 2 if n < 20 else None, "category": n % 3 if n % 7 else None}
        cheap = line["tiers"][HAIKU]
        cheap |= {"output": "Yes." if n % 5 else None, "score": cheap["score"] if n % 11 else None}
        cells = {key: gap if value is None else np.array(value)[()] for key, value in cheap.items()}
        framed.append(line | {"tiers": line["tiers"] | {HAIKU: cells}})
    frame = pd.DataFrame(framed)
    frame.to_json(file := tmp_path / "outcomes.jsonl", orient="records", lines=True)

    expected = calibrate(plain, max_loss=0.1)
    assert (expected.units, expected.kind, expected.signals) == (110, "cascade", ["score", "category"])
    assert calibrate(frame.to_dict("records"), max_loss=0.1).model_dump() == expected.model_dump()
    from_file = calibrate(file, max_loss=0.1)
    assert (from_file.policy, from_file.interval) == (expected.policy, expected.interval)
    with pytest.raises(InputError, match=r"frame\.to_dict"):
        calibrate(frame)
