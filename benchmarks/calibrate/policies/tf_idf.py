"""TF-IDF whose terms and weights come from the training cases alone, for texts that are split only once."""

from typing import TYPE_CHECKING

import numpy as np

from tierroute.benchmarks.calibrate.outcomes.table import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


def fitted_idf(counts: "csr_matrix", rows: Array) -> Array:
    """It is 0 for a term that fewer than two of those rows have."""
    texts = np.bincount(counts[rows].indices, minlength=counts.shape[1])
    return np.where(texts > 1, 1 + np.log((1 + len(rows)) / (1 + texts)), 0)


def scaled(counts: "csr_matrix", factors: Array) -> "csr_matrix":
    """With each column times its factor, and then each row at a length of 1."""
    from scipy.sparse import csr_matrix

    values, sizes = counts.data * factors[counts.indices], np.diff(counts.indptr)
    squares = csr_matrix((values**2, counts.indices, counts.indptr), counts.shape) @ np.ones(counts.shape[1])
    values /= np.repeat(np.sqrt(np.where(squares > 0, squares, 1)), sizes)
    return csr_matrix((values, counts.indices, counts.indptr), counts.shape)
