"""A learned model's file: versioned JSON, which holds only data and runs no code."""

import base64
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tierroute.router.atomic_write import replacing
from tierroute.router.readers.files import read_bytes
from tierroute.router.workflow.answers_part import AnswersPart
from tierroute.router.workflow.encoder import EncoderPin, OnnxEncoder
from tierroute.schemas.errors import InputError, summarize
from tierroute.steps.kinds.embeddings import SIGNALS, Embeddings
from tierroute.steps.kinds.linear_model import LinearModel
from tierroute.steps.kinds.text_features import Vocabulary

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FORMAT = 3
MAX_BYTES = 64 * 2**20
_KIND = "tierroute learned model"
_PRECISIONS = ("<f2", "<f4", "<f8")


class _EmbeddingsPart(BaseModel):
    """The fields of `Embeddings`. The three arrays are in half precision."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    encoder: EncoderPin
    gamma: Annotated[float, Field(gt=0)]
    signal_weights: Annotated[list[float], Field(min_length=SIGNALS, max_length=SIGNALS)]
    label_offsets: list[float]
    vector_labels: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    centre: str
    vectors: str
    weights: str


class _Document(BaseModel):
    """The contents of a learned model's file. The fields with a default came with format 2, and `answers` with 3."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    kind: str
    format: Literal[1, 2, 3]
    digest: str
    labels: list[str]
    threshold: float | None
    max_chars: Annotated[int, Field(ge=4, le=100_000)]
    intercepts: list[float]
    terms: list[str]
    idf: list[Annotated[float, Field(gt=0)]]
    precision: Literal["<f2", "<f4", "<f8"]
    weights: str
    candidates: Annotated[int, Field(ge=0)] = 0
    embeddings: _EmbeddingsPart | None = None
    answers: AnswersPart | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearnedModel(LinearModel):
    """A small local model for a `Learned` step, as `learn` and `calibrate` make it."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises `InputError` for a file that is too large, damaged, or from a later release.

        An embedding model is read now too, and downloaded if it is from the hub and not in the hub's cache.
        """
        data = _json_of(Path(path))
        with _as_damage(path):
            document = _Document.model_validate(data)
        encoder = _encoder_of(document.embeddings.encoder, Path(path)) if document.embeddings else None
        with _as_damage(path):
            return cls._of(document, encoder)

    def save(self, path: str | os.PathLike[str]) -> None:
        """The file takes the place of an earlier one only once it is whole."""
        text = self._document(Path(path)).model_dump_json(exclude_defaults=True) + "\n"
        if len(text.encode()) > MAX_BYTES:
            raise InputError(f"cannot write {path}: the model is over the limit of {MAX_BYTES // 2**20} MB")
        if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113 (Path raises on a long name)
            raise InputError(f"cannot write {path}: it is not a plain file")
        with replacing(Path(path), mode=0o666) as file:  # Workers of other users load it, as they do the workflow.
            file.write(text)

    def _document(self, path: Path) -> _Document:
        import numpy as np

        with np.errstate(over="ignore"):
            precision: Any = next(each for each in _PRECISIONS if (self.weights.astype(each) == self.weights).all())
        return _Document(
            kind=_KIND,
            format=3 if self.answers else 2 if self.candidates or self.embeddings else 1,
            digest=self.digest,
            labels=list(self.labels),
            threshold=self.threshold,
            max_chars=self.vocabulary.max_chars,
            intercepts=list(self.intercepts),
            terms=self.vocabulary.terms,
            idf=self.vocabulary.idf,
            precision=precision,
            weights=_text_of(self.weights, precision),
            candidates=self.candidates,
            embeddings=_part_of(self.embeddings, path) if self.embeddings else None,
            answers=AnswersPart.of(self.answers) if self.answers else None,
        )

    @classmethod
    def _of(cls, document: _Document, encoder: OnnxEncoder | None) -> Self:
        rows, columns = len(document.terms), len(document.labels) or 1
        weights = _array_of(document.weights, document.precision)
        sizes = (len(document.idf), len(document.intercepts), weights.size)
        if sizes != (rows, columns, rows * columns) or len(document.labels) == 1:
            raise ValueError("the sizes of its parts do not agree")
        model = cls(
            vocabulary=Vocabulary(document.terms, document.idf, document.max_chars),
            weights=weights.reshape(rows, columns),
            intercepts=tuple(document.intercepts),
            labels=tuple(document.labels),
            threshold=document.threshold,
            candidates=document.candidates,
            answers=document.answers.restored() if document.answers else None,
        )
        if encoder and document.embeddings:
            model = replace(model, embeddings=_embeddings_of(document.embeddings, encoder, len(model.labels)))
        if model.digest != document.digest:
            raise ValueError("it does not match its digest")
        return model


def is_model_file(path: Path) -> bool:
    """Whether this release could have written it. Its embedding model need not be at hand."""
    try:
        _Document.model_validate(_json_of(path))
    except (InputError, ValidationError):
        return False
    return True


@contextmanager
def _as_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        problem = summarize(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{path} is damaged ({problem}); restore it, or make it again") from None


def _text_of(array: "NDArray[np.floating]", precision: str) -> str:
    return base64.b64encode(array.astype(precision).tobytes()).decode()


def _array_of(text: str, precision: str) -> "NDArray[Any]":
    import numpy as np

    array = np.frombuffer(base64.b64decode(text, validate=True), precision)
    if not np.isfinite(array).all():
        raise ValueError("a weight is not a finite number")
    # Half precision is small on disk, and slow to compute with.
    return array.astype(np.promote_types(array.dtype, np.float32))


def _part_of(embeddings: Embeddings, path: Path) -> _EmbeddingsPart:
    encoder = embeddings.encoder
    assert isinstance(encoder, OnnxEncoder)
    pin = encoder.pin
    if encoder.folder and not Path(pin.source).is_absolute():  # So that the two can be moved together.
        source = Path(os.path.relpath(encoder.folder.resolve(), path.resolve().parent)).as_posix()
        pin = pin.model_copy(update={"source": source})
    return _EmbeddingsPart(
        encoder=pin,
        gamma=embeddings.gamma,
        signal_weights=list(embeddings.signal_weights),
        label_offsets=list(embeddings.label_offsets),
        vector_labels=embeddings.vector_labels.tolist(),
        centre=_text_of(embeddings.centre, "<f2"),
        vectors=_text_of(embeddings.vectors, "<f2"),
        weights=_text_of(embeddings.weights, "<f2"),
    )


def _encoder_of(pin: EncoderPin, path: Path) -> OnnxEncoder:
    try:
        return OnnxEncoder.pinned(pin, None if pin.commit else path.resolve().parent / pin.source)
    except InputError as error:
        raise InputError(f"{path} needs its embedding model: {error}") from None


def _embeddings_of(part: _EmbeddingsPart, encoder: OnnxEncoder, labels: int) -> Embeddings:
    import numpy as np

    if len(part.label_offsets) != labels or max(part.vector_labels) >= labels:
        raise ValueError("the sizes of its parts do not agree")
    return Embeddings(
        encoder=encoder,
        centre=_array_of(part.centre, "<f2"),
        vectors=_array_of(part.vectors, "<f2").reshape(len(part.vector_labels), -1),
        vector_labels=np.array(part.vector_labels),
        weights=_array_of(part.weights, "<f2").reshape(len(part.vector_labels), labels),
        gamma=part.gamma,
        signal_weights=tuple(part.signal_weights),
        label_offsets=tuple(part.label_offsets),
    )


def _json_of(path: Path) -> dict[str, Any]:
    content = read_bytes(path, limit=MAX_BYTES)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        if _KIND.encode() in content[:100]:
            raise InputError(f"{path} is damaged (it is cut off, or not JSON); restore it, or make it again") from None
        data = None
    if not isinstance(data, dict) or data.get("kind") != _KIND:
        raise InputError(f"{path} is not a model that `tierroute learn` or `tierroute calibrate` wrote")
    if isinstance(version := data.get("format"), int) and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this release reads up to {FORMAT}; upgrade tierroute")
    return data
