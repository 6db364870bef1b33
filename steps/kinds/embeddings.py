"""The part of a classifier that compares a text's embedding with those of the messages that it was fitted on."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SIGNALS = 5
"""How many numbers `signals` gives."""
PEAKS = 768
"""How many numbers of an embedding are peaks. Their directions are part of the format of a learned model's file."""


class Encoder(Protocol):
    """An embedding model that is already in memory."""

    @property
    def digest(self) -> str:
        """Changes with anything that can change an embedding."""

    def embed(self, text: str) -> "NDArray[np.float32]":
        """What `pooled` makes of the text's tokens."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Embeddings:
    """A kernel model of a text's embedding, and a logistic model of whether the classifier's best label is right.

    Attributes:
        centre: The mean embedding of the messages that were kept from training.
        vectors: A row for each of those, as `centred` gives it.
        vector_labels: The number of each one's label.
        weights: A row for each vector, and a column for each label.
        gamma: How fast the kernel falls with the distance.
        signal_weights: Those of the logistic model, whose intercept is the best label's in `label_offsets`.
    """

    encoder: Encoder
    centre: "NDArray[np.float32]"
    vectors: "NDArray[np.float32]"
    vector_labels: "NDArray[np.intp]"
    weights: "NDArray[np.float32]"
    gamma: float
    signal_weights: tuple[float, ...]
    label_offsets: tuple[float, ...]

    @property
    def digest(self) -> str:
        parts = [self.encoder.digest, self.vector_labels.tolist(), self.gamma, self.signal_weights, self.label_offsets]
        arrays = b"".join(each.astype("<f4").tobytes() for each in (self.centre, self.vectors, self.weights))
        return hashlib.sha256(json.dumps(parts).encode() + arrays).hexdigest()

    def rate(self, text: str, from_terms: "NDArray[np.float64]") -> "tuple[NDArray[np.float64], float]":
        """Each label's output, with what the text's terms gave added in, and a score between 0 and 1 for the best."""
        import numpy as np

        vector = centred(self.encoder.embed(text), self.centre)
        # Unlike `@`, einsum starts no threads, which would cost more than these small products.
        near = kernel(np.einsum("ij,j->i", self.vectors, vector), self.gamma)
        outputs = from_terms + np.einsum("i,ij->j", near, self.weights)
        best, found = signals(outputs, near, self.vector_labels)
        log_odds = np.dot(found, self.signal_weights) + self.label_offsets[best]
        return outputs, float(np.exp(-np.logaddexp(0, -log_odds)))


def pooled(tokens: "NDArray[np.float32]") -> "NDArray[np.float32]":
    """The mean of the tokens' vectors, and then their peaks: the furthest that any goes in each of many directions.

    One telling word is diluted in the mean, and stands out in the peaks.
    """
    import numpy as np

    peaks = np.einsum("ij,kj->ik", _unit(tokens), _directions(tokens.shape[1])).max(axis=0)
    return _joined(tokens.mean(axis=0), peaks)


def centred(embeddings: "NDArray[np.float32]", centre: "NDArray[np.float32]") -> "NDArray[np.float32]":
    """Without what all the messages have in common, which is far more for the peaks than for the mean."""
    offsets = embeddings - centre
    return _joined(offsets[..., :-PEAKS], offsets[..., -PEAKS:])


def _joined(mean: "NDArray[np.float32]", peaks: "NDArray[np.float32]") -> "NDArray[np.float32]":
    """A vector of length 1, in which the two parts weigh the same."""
    import numpy as np

    return _unit(np.concatenate([_unit(mean), _unit(peaks)], axis=-1))


def _unit(vectors: "NDArray[np.float32]") -> "NDArray[np.float32]":
    import numpy as np

    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12), np.float32)


@cache
def _directions(size: int) -> "NDArray[np.float32]":
    """They come from a hash, which no release of NumPy can change."""
    import numpy as np

    noise = np.frombuffer(hashlib.shake_256(b"peaks").digest(PEAKS * size), np.uint8)
    return np.asarray(noise.reshape(PEAKS, size) - 127.5, np.float32)


def kernel(cosines: "NDArray[np.float32]", gamma: float) -> "NDArray[np.float32]":
    """1 for two equal embeddings, and less the further apart they are."""
    import numpy as np

    return np.asarray(np.exp(gamma * (cosines - 1)))


def signals(
    outputs: "NDArray[np.floating]", near: "NDArray[np.float32]", labels: "NDArray[np.intp]"
) -> tuple[int, list[float]]:
    """The best label, and what tells whether it is right. Training shares this code, so the two cannot disagree.

    They are the three best outputs, and how near the nearest message is with that label, and with any other.
    """
    ranked = outputs.argsort(kind="stable")[::-1]
    agrees = labels == ranked[0]
    best_three = [*outputs[ranked[:3]].tolist(), 0.0][:3]
    return int(ranked[0]), [*best_three, float((near * agrees).max()), float((near * ~agrees).max())]
