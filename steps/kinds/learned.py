"""The step that asks a small local model, and how its label becomes the answer of a run."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, FiniteFloat, InstanceOf, create_model
from pydantic.json_schema import SkipJsonSchema

from tierroute.schemas.errors import InputError
from tierroute.steps.effects import Effects
from tierroute.steps.kinds.answer_check import check_answer
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.kinds.linear_model import LinearModel, Prediction, Score
from tierroute.steps.outcomes import Done, Output
from tierroute.steps.outputs.output_type import InvalidOutput, OutputType, Written

_PREDICTION_TOKENS, _CANDIDATE_TOKENS = 20, 8


@dataclass(frozen=True, kw_only=True)
class Learned(BaseStep):
    """Reads the message's text with a local model, at no cost. `model` is a `LearnedModel` or the path of one.

    A classifier gives `label`, `score`, `sure` and `candidates`, and needs an edge for when it is not sure. A scoring
    model gives `score`.

    A model of answers makes it a check. It scores the output before it, and passes that on unless the score is
    `reject_at` or more. Then it ends with `error_rejected`.
    """

    kind = "learned"

    model: InstanceOf[LinearModel] | Path | str
    reject_at: FiniteFloat | None = None

    @property
    def loaded(self) -> LinearModel:
        assert isinstance(self.model, LinearModel), "a workflow reads the file when it is built"
        return self.model

    @cached_property
    def output_type(self) -> OutputType | None:
        """It lists the labels, so that edges are checked against them."""
        if self.can_reject:
            return None
        if not self.loaded.labels:
            return OutputType(Score)
        literal: Any = Literal
        fields: dict[str, Any] = {"label": (literal[self.loaded.labels] | None, ...)}
        if not self.loaded.candidates:
            # Paused runs pin the schema, and recordings hold the prompts that show the output. Both stay as they were.
            fields["candidates"] = (SkipJsonSchema[list[str]], Field([], exclude=True))
        return OutputType(create_model("Prediction", __base__=Prediction, **fields))

    @property
    def local_classifier(self) -> LinearModel | None:
        return self.loaded if self.loaded.labels else None

    @property
    def can_reject(self) -> bool:  # type: ignore[override]
        return self.reject_at is not None

    @property
    def makes_output(self) -> bool:
        return not self.can_reject

    @property
    def passes_output_on(self) -> bool:
        return self.can_reject

    @property
    def output_size(self) -> int:
        return _PREDICTION_TOKENS + _CANDIDATE_TOKENS * self.loaded.candidates if self.makes_output else 0

    def with_models_found(self, wire_id: Callable[[str], str], load: Callable[[Path | str], LinearModel]) -> Self:
        try:
            step = self if isinstance(self.model, LinearModel) else replace(self, model=load(self.model))
        except InputError as error:
            raise self.fault(f"model: {error}", "model") from None
        if step.loaded.answers and not self.can_reject:
            raise self.fault("this model scores answers, so give `reject_at`, the score that rejects one", "model")
        if self.can_reject and not step.loaded.answers:
            raise self.fault("reject_at: this model reads the message, and no answer; use an edge", "reject_at")
        return step

    def pins(self) -> dict[str, Any]:
        return (
            super().pins() | {"model": self.loaded.digest} | ({"reject_at": self.reject_at} if self.can_reject else {})
        )

    async def perform(self, effects: Effects) -> Done:
        if self.loaded.answers and self.reject_at is not None:
            return check_answer(self.loaded.answers, self.reject_at, effects)
        assert self.output_type is not None
        prediction = self.loaded.predict(effects.state.message_text)
        data = prediction.model_dump(exclude=None if self.loaded.candidates else {"candidates"})
        return Done(Output(self.output_type.restore(data), data, typed_by=self.name))


class RouterOutput(OutputType):
    """A router's output type, which also takes the sure label of one of its `classifiers`."""

    def __init__(self, annotation: Any, classifiers: Collection[str]) -> None:
        super().__init__(annotation)
        self._classifiers = classifiers

    def adopt(self, output: Output) -> Written:
        if output.typed_by not in self._classifiers:
            return super().adopt(output)
        if not output.data["sure"]:
            raise InvalidOutput(f"{output.typed_by} was not sure, and no later step gave an answer")
        return self.of_label(output.data["label"], output.data["score"])

    def of_label(self, label: str, score: float) -> Written:
        """Labels are kept as text, so one that spells a number or a boolean is also tried as that."""
        try:
            return self._holding(label, score)
        except InvalidOutput:
            with suppress(ValueError, InvalidOutput):
                return self._holding(json.loads(label.lower()), score)
            raise

    def _holding(self, label: Any, score: float) -> Written:
        data = {"score": score, "sure": True, self._label_field: label} if self.shape.fields else label
        return Written(self.restore(data, extra="ignore"), data)

    @cached_property
    def _label_field(self) -> str:
        fields = [name for name in self.shape.fields if name not in ("score", "sure")]
        if "label" in fields:
            return "label"
        schema = self._adapter.json_schema(by_alias=False)
        candidates = [name for name in fields if name in schema.get("required", ())] or fields
        if len(candidates) != 1:
            raise InvalidOutput("it has no field `label`, and no single required field to hold the label")
        return candidates[0]
