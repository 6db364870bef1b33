"""An ONNX embedding model from the Hugging Face hub or a folder, pinned by the digests of its two files."""

import hashlib
import os
import re
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from tierroute.router.readers.files import read_bytes
from tierroute.schemas.errors import InputError, TierrouteError
from tierroute.steps.kinds.embeddings import pooled
from tierroute.steps.kinds.text_features import ends_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DEFAULT = "Xenova/all-MiniLM-L6-v2"
_DEFAULT_COMMIT = "751bff37182d3f1213fa05d7196b954e230abad9"

_Graph = Literal["onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx"]
_GRAPHS: tuple[_Graph, ...] = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_TOKENIZER = "tokenizer.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MAX_BYTES = 2 * 2**30
# These are part of the format of a learned model's file. In English, the characters run out before the tokens do.
_MAX_CHARS, _MAX_TOKENS = 500, 128
_INTEGERS = {"tensor(int32)": "int32", "tensor(int64)": "int64"}


class EncoderPin(BaseModel):
    """Where an embedding model is, and the SHA-256 of its files. `source` is on the hub if there is a `commit`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: str
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40}$")] | None
    graph: _Graph
    graph_sha256: str
    tokenizer_sha256: str


class OnnxEncoder:
    """All reading and downloading is over once it is made, so `embed` only computes."""

    def __init__(self, pin: EncoderPin, folder: Path | None, graph: bytes, tokenizer: bytes) -> None:
        self.pin, self.folder = pin, folder
        self.digest = f"{pin.graph_sha256} {pin.tokenizer_sha256}"
        try:
            self._session, self._tokenizer = _started(graph, tokenizer)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise self._unusable(error) from None
        self._inputs = {each.name: _INTEGERS.get(each.type, "int64") for each in self._session.get_inputs()}

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be pickled, and a model can."""
        return type(self).pinned, (self.pin, self.folder)

    @classmethod
    def find(cls, source: str | os.PathLike[str]) -> Self:
        """For training: whatever that folder, or else the hub, has now."""
        _require_extra()
        name, folder, commit = os.fspath(source), None, None
        if name and os.path.isdir(name):  # noqa: PTH112 (Path raises on a long name)
            folder = Path(name).absolute()
            graph = next((each for each in _GRAPHS if (folder / each).is_file()), None)
            if graph is None:
                raise InputError(f"{name} has no ONNX model; it needs {_TOKENIZER} and one of {', '.join(_GRAPHS)}")
        elif os.path.isfile(name):  # noqa: PTH113
            raise InputError(f"{name} is a file; give the folder that has {_TOKENIZER} and the ONNX model")
        elif isinstance(source, str) and _HUB_NAME.fullmatch(name):
            graph, commit = _on_the_hub(name)
        else:
            raise InputError(f"there is no folder {name!r}; give one, or a model on the hub, such as {DEFAULT}")
        files = [_read(name, commit, folder, each) for each in (graph, _TOKENIZER)]
        one, other = map(_sha256, files)
        pin = EncoderPin(source=name, commit=commit, graph=graph, graph_sha256=one, tokenizer_sha256=other)
        return cls(pin, folder, *files)

    @classmethod
    def pinned(cls, pin: EncoderPin, folder: Path | None) -> Self:
        """The very files that a classifier was trained with. `folder` is where they are, if not on the hub."""
        _require_extra()
        files = []
        for name, expected in ((pin.graph, pin.graph_sha256), (_TOKENIZER, pin.tokenizer_sha256)):
            files.append(_read(pin.source, pin.commit, folder, name))
            if _sha256(files[-1]) != expected:
                raise InputError(
                    f"{name} in {folder or pin.source} is not the file that it was trained with, whose SHA-256 is "
                    f"{expected}; restore that file, or train again"
                )
        return cls(pin, folder, *files)

    def embed(self, text: str) -> "NDArray[np.float32]":
        """One text at a time, since what a quantised model makes of a text depends on the others in its batch."""
        import numpy as np

        tokens = self._tokenizer.encode(ends_of(text, _MAX_CHARS).encode(errors="replace").decode())
        given = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        try:
            # Only a tokenizer with no marks for the start and the end can give no token.
            inputs = {name: np.array([given[name] or [0]], kind) for name, kind in self._inputs.items()}
            output = np.asarray(self._session.run(None, inputs)[0][0], np.float32)
        except Exception as error:
            raise self._unusable(error) from None
        if output.ndim not in (1, 2) or not output.size or not np.isfinite(output).all():
            raise self._unusable("its first output is not a finite vector for the text, or for each token")
        return pooled(np.atleast_2d(output))

    def _unusable(self, problem: object) -> InputError:
        cause = f"it takes the unknown input {problem}" if isinstance(problem, KeyError) else str(problem)
        return InputError(f"{self.pin.source} cannot be used as an embedding model: {' '.join(cause.split()):.300}")


def _require_extra() -> None:
    if not all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
        raise TierrouteError("embeddings need ONNX Runtime and tokenizers: pip install 'tierroute[embed]'")


@lru_cache(maxsize=2)
def _started(graph: bytes, tokenizer: bytes) -> tuple[Any, Any]:
    """Kept, since the variants of a workflow each load its model."""
    # ONNX Runtime reports its use to its maker, unless this is set before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime  # type: ignore[import-untyped]
    from tokenizers import Tokenizer, Truncation

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Its errors are raised too.
    # A graph can keep its weights in other files, which no digest covers. This leaves it nowhere to find them.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    splitter = Tokenizer.from_str(tokenizer.decode("utf-8-sig"))
    splitter.padding, splitter.truncation = None, Truncation(_MAX_TOKENS)
    # From bytes, so that what runs is what was hashed.
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"]), splitter.compile()


def _on_the_hub(name: str) -> tuple[_Graph, str]:
    """The first graph that it has, and the commit, after which the hub's cache names a folder."""
    if name == DEFAULT:
        return _GRAPHS[0], _DEFAULT_COMMIT
    problems = []
    for graph in _GRAPHS[:2]:
        try:
            return graph, _downloaded(name, None, graph).parents[1].name
        except InputError as error:
            problems.append(error)
    raise InputError(f"there is no folder {name!r}, and tierroute {problems[-1]}")


def _read(source: str, commit: str | None, folder: Path | None, name: str) -> bytes:
    return read_bytes(folder / name if folder else _downloaded(source, commit, name), limit=_MAX_BYTES)


def _downloaded(source: str, commit: str | None, name: str) -> Path:
    """With a commit, a file that is in the hub's cache costs no request."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, name, revision=commit))
    except Exception as error:  # The network's, the disk's and the hub's own.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot get {name} of {source} from the Hugging Face hub: {cause:.300}") from None


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
