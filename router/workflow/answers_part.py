"""The part of a learned model's file that scores answers."""

import base64
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from tierroute.steps.kinds.answer_features import NumberKind, TermKind
from tierroute.steps.kinds.answer_model import AnswerModel, NumberWeight, TermWeights

_TYPES = ("<i4", "<f4", "<f4")
"""Of the hashes, the inverse document frequencies and the weights, which are in base64."""


class AnswersPart(BaseModel):
    """The fields of `AnswerModel`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_chars: Annotated[int, Field(ge=4, le=100_000)]
    score_field: str | None
    intercept: float
    numbers: dict[NumberKind, NumberWeight]
    terms: dict[TermKind, tuple[str, str, str]]

    @classmethod
    def of(cls, model: AnswerModel) -> Self:
        return cls(
            max_chars=model.max_chars,
            score_field=model.score_field,
            intercept=model.intercept,
            numbers=dict(model.numbers),
            terms={kind: _encoded(weights) for kind, weights in model.terms.items()},
        )

    def restored(self) -> AnswerModel:
        """Raises `ValueError` if it is damaged."""
        return AnswerModel(
            max_chars=self.max_chars,
            score_field=self.score_field,
            intercept=self.intercept,
            numbers=self.numbers,
            terms={kind: _decoded(parts) for kind, parts in self.terms.items()},
        )


def _encoded(weights: TermWeights) -> Any:
    typed = zip(weights, _TYPES, strict=True)
    return [base64.b64encode(part.astype(type_).tobytes()).decode() for part, type_ in typed]


def _decoded(parts: tuple[str, str, str]) -> TermWeights:
    import numpy as np

    typed = zip(parts, _TYPES, strict=True)
    hashes, idf, weights = (np.frombuffer(base64.b64decode(part, validate=True), type_) for part, type_ in typed)
    if not (len(hashes) == len(idf) == len(weights) and np.isfinite(idf).all() and np.isfinite(weights).all()):
        raise ValueError("its terms do not each have a finite weight")
    return TermWeights(hashes, idf.astype(float), weights.astype(float))
