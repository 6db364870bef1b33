"""The `Learned` step, and its model's file."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from typing import Literal

import pytest
from places import FIXTURES
from pydantic import BaseModel
from support import Decision, scripted

from tierroute import (
    Ask,
    Classify,
    Edge,
    Function,
    InputError,
    Learned,
    LearnedModel,
    Prediction,
    Router,
    WorkflowError,
    forecast,
)
from tierroute.benchmarks.learn.features import TextFeatures, scoring_model

pytestmark = pytest.mark.slow

FIXTURE = FIXTURES / "learned-format-1.json"
SURE, UNSURE = "I want a refund", "hello"
Label = Literal["delivery", "refund"]


class Intent(BaseModel):
    intent: Label
    note: str = ""


def local(model=FIXTURE, to="haiku"):
    return Learned("local", model=model, next=[Edge(to, when={"sure": False})])


def test_a_file_of_format_1_predicts_what_it_did():
    model = LearnedModel.load(FIXTURE)
    assert model.predict("Where is my PARCEL?") == Prediction(label="delivery", score=1.999936, sure=True)
    assert model.predict("支払い") == Prediction(label=None, score=0, sure=False)


def test_a_model_of_format_1_is_saved_pinned_and_shown_as_it_was(tmp_path):
    LearnedModel.load(FIXTURE).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(FIXTURE.read_text())
    router, sim = scripted([local(), Classify("haiku", output=Label)], {"output": "refund"})
    router.run(UNSURE)
    assert router.workflow.pins["local"]["output"] == "f6753e8daca7"  # As release 0.1.0 pinned it.
    assert "candidates" not in str(sim.requests[0].body)


def test_the_next_step_is_shown_the_candidates(tmp_path):
    replace(LearnedModel.load(FIXTURE), candidates=3, threshold=99.0).save(tmp_path / "model.json")
    router, sim = scripted([local(tmp_path / "model.json"), Classify("haiku", output=Label)], {"output": "refund"})
    result = router.run(SURE)
    assert router.get(result.run_id).outputs["local"].candidates == ["refund", "delivery"]
    assert '"candidates":["refund","delivery"]' in str(sim.requests[0].body).replace(" ", "")
    assert router.workflow.classifiers["local"].predict("支払い").candidates == []


@pytest.mark.parametrize(
    ("output", "said", "answers"),
    [
        (Label, {"output": "delivery"}, ["refund", "delivery"]),
        (Intent, {"intent": "delivery"}, [Intent(intent="refund"), Intent(intent="delivery")]),
    ],
)
def test_it_answers_in_the_routers_type_where_it_is_sure_and_passes_the_rest_on(output, said, answers):
    router, _ = scripted([local(), Classify("haiku", output=output)], said, output=output)
    sure, unsure = router.run(SURE), router.run(UNSURE)
    assert [sure.output, unsure.output] == answers
    assert (sure.path, sure.cost_usd, unsure.path) == (["local"], 0, ["local", "haiku"])
    assert router.get(sure.run_id).output == answers[0]
    assert unsure.outputs["local"].label is None


@pytest.mark.parametrize(
    ("labels", "output", "answer"), [(("1", "2"), Literal[1, 2], 2), (("FALSE", "TRUE"), bool, True)]
)
def test_a_label_that_spells_a_number_or_a_boolean_becomes_one(labels, output, answer):
    model = replace(LearnedModel.load(FIXTURE), labels=labels)
    router, _ = scripted([local(model), Classify("haiku", output=output)], output=output)
    assert router.run(SURE).output == answer


def test_an_unsure_prediction_that_is_only_passed_on_is_no_answer():
    router, _ = scripted([local(to="nothing"), Function("nothing", lambda ctx: None)], output=str)
    assert router.run(SURE).output == "refund"
    assert "local was not sure" in router.run(UNSURE).reason


@pytest.mark.parametrize(
    ("edges", "output", "problem"),
    [
        ([Edge("haiku", when={"sure": True})], None, "needs an edge for the messages that it is not sure of"),
        ([Edge("haiku", when={"label": "refnud"}), "haiku"], None, "did you mean 'refund'"),
        ([Edge("haiku", when={"sure": False})], Literal["refund"], "the label 'delivery'"),
        ([Edge("haiku", when={"sure": False})], Decision, "no single required field"),
    ],
)
def test_a_workflow_that_would_misuse_a_label_is_refused(edges, output, problem):
    with pytest.raises(WorkflowError, match=problem):
        scripted(
            [Learned("local", model=FIXTURE, next=edges), Classify("haiku", output=output or Label)], output=output
        )


def test_a_function_can_make_any_output_from_the_label():
    def decide(ctx) -> Decision:
        return Decision(action="route", reason=ctx.previous.label)

    first = Learned("local", model=FIXTURE, next=[Edge("decide", when={"sure": True}), "haiku"])
    router, _ = scripted([first, Function("decide", decide), Classify("haiku", output=Decision)], output=Decision)
    assert router.run(SURE).output.reason == "refund"


@pytest.mark.parametrize("pieces", [False, True])
def test_a_scoring_step_computes_the_features_that_it_was_trained_on(tmp_path, pieces):
    texts = ["prove the theorem", "Prove it, prove it", "say hi", "say it " * 2_000, ""]
    features = TextFeatures.fit(texts, pieces=pieces)
    weights = [1 / 3 if "prove" in term else -0.01 for term in features.vocabulary.terms]
    scoring_model(features, weights, 0.05).save(tmp_path / "model.json")
    first = Learned("rate", model=tmp_path / "model.json", next=[Edge("hard", when={"score": {"gt": 0.1}})])
    router, _ = scripted([first, Function("hard", lambda ctx: "hard")])
    results = [router.run(text or "\N{SNOWMAN}") for text in texts]
    assert [each.outputs["rate"].score for each in results] == pytest.approx(features.transform(texts) @ weights + 0.05)
    assert [len(each.path) for each in results] == [2, 2, 1, 1, 1]


def test_a_long_message_is_read_at_both_ends():
    assert LearnedModel.load(FIXTURE).guess("\N{SNOWMAN} " * 50_000 + SURE)[0] == "refund"


def test_another_model_makes_another_workflow_and_a_paused_run_keeps_its_prediction(tmp_path):
    model = LearnedModel.load(FIXTURE)
    steps = [Ask("ask", question="Sure?", next="say"), Function("say", lambda ctx: ctx.outputs["local"].label)]
    before, after = (
        scripted([Learned("local", model=each, next="ask"), *steps], store=tmp_path / "runs.db")[0]
        for each in (model, replace(model, threshold=99.0))
    )
    assert after.resume(before.run(SURE).run_id, reply="yes").output == "refund"
    assert before.workflow.digest != after.workflow.digest


FLOW = """\
version: 1
output: {intent: [delivery, refund]}
steps:
  - {name: local, kind: learned, model: model.json, next: [{to: haiku, when: {sure: false}}]}
  - {name: haiku, kind: classify, output: {intent: [delivery, refund]}}
"""


def test_a_workflow_file_finds_the_model_beside_it_and_needs_no_scikit_learn(tmp_path):
    (tmp_path / "flow.yaml").write_text(FLOW)
    with pytest.raises(WorkflowError, match=r"flow\.yaml.*4.*cannot read .*model\.json"):
        Router.from_file(tmp_path / "flow.yaml")
    shutil.copy(FIXTURE, tmp_path / "model.json")
    code = (
        "import sys; sys.modules['sklearn'] = None; from tierroute.cli import main; "
        "main(['run', sys.argv[1], '-', '--simulate', '--json'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "flow.yaml"], input=SURE, capture_output=True, text=True
    )
    assert json.loads(done.stdout)["output"] == {"intent": "refund"}


def test_a_forecast_charges_only_for_what_is_passed_on():
    router, _ = scripted([local(), Classify("haiku", output=Label)])
    few, all_of_them = (
        forecast(router, [SURE], encoding="cl100k_base_offline", shares={"local": {"haiku": share}})
        for share in (0.25, 1)
    )
    assert float(few.cost_usd) == pytest.approx(float(all_of_them.cost_usd) / 4, rel=0.01)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda data: json.dumps(data)[:500], "is damaged .it is cut off"),
        (lambda data: "\x80\x04pickle", "is not a model"),
        (lambda data: json.dumps(data | {"format": 99}), "has format 99.*upgrade tierroute"),
        (lambda data: json.dumps(data | {"threshold": 0.01}), "does not match its digest"),
        (lambda data: json.dumps(data | {"terms": []}), "sizes of its parts"),
        (lambda data: json.dumps(data | {"weights": "!"}), "is damaged"),
        (lambda data: json.dumps(data | {"precision": "O"}), "is damaged .precision"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, change, problem):
    (tmp_path / "model.json").write_text(change(json.loads(FIXTURE.read_text())))
    with pytest.raises(InputError, match=problem):
        LearnedModel.load(tmp_path / "model.json")


def test_an_oversized_file_is_refused(tmp_path):
    with (tmp_path / "model.json").open("wb") as file:
        file.truncate(65 * 2**20)
    with pytest.raises(InputError, match="over the limit of 64 MB"):
        LearnedModel.load(tmp_path / "model.json")
