"""The part of a classifier that compares a text's embedding with those of the messages that it was fitted on."""

import hashlib
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SIGNALS = 5
"""How many numbers `signals` gives."""


class Encoder(Protocol):
    """An embedding model that is already in memory."""

    @property
    def digest(self) -> str:
        """Changes with anything that can change an embedding."""

    def embed(self, text: str) -> "NDArray[np.float32]":
        """A vector of length 1."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Embeddings:
    """A kernel model of a text's embedding, and a logistic model of whether the classifier's best label is right.

    Attributes:
        vectors: A row for each message that was kept from training.
        vector_labels: The number of each one's label.
        weights: A row for each vector, and a column for each label.
        gamma: How fast the kernel falls with the distance.
        signal_weights: Those of the logistic model, whose intercept is the best label's in `label_offsets`.
    """

    encoder: Encoder
    vectors: "NDArray[np.float32]"
    vector_labels: "NDArray[np.intp]"
    weights: "NDArray[np.float32]"
    gamma: float
    signal_weights: tuple[float, ...]
    label_offsets: tuple[float, ...]

    @property
    def digest(self) -> str:
        parts = [self.encoder.digest, self.vector_labels.tolist(), self.gamma, self.signal_weights, self.label_offsets]
        arrays = b"".join(each.astype("<f4").tobytes() for each in (self.vectors, self.weights))
        return hashlib.sha256(json.dumps(parts).encode() + arrays).hexdigest()

    def rate(self, text: str, from_terms: "NDArray[np.float64]") -> "tuple[NDArray[np.float64], float]":
        """Each label's output, with what the text's terms gave added in, and a score between 0 and 1 for the best."""
        import numpy as np

        # Unlike `@`, einsum starts no threads, which would cost more than these small products.
        near = kernel(np.einsum("ij,j->i", self.vectors, self.encoder.embed(text)), self.gamma)
        outputs = from_terms + np.einsum("i,ij->j", near, self.weights)
        best, found = signals(outputs, near, self.vector_labels)
        log_odds = np.dot(found, self.signal_weights) + self.label_offsets[best]
        return outputs, float(np.exp(-np.logaddexp(0, -log_odds)))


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
