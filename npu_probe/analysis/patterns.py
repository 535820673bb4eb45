"""Shapes that an error can have, and that rounding does not give it."""

import math

import numpy as np
from numpy.typing import NDArray

from npu_probe.analysis.flow import Finding
from npu_probe.storage.records import Value
from npu_probe.summary.model import sketch_vector


def constant_factor(finding: Finding, unexplained: float) -> float | None:
    """The factor that turns the reference into the target, if it leaves at most this share of the error."""
    a, b = sketch_vector(finding.value.content.summary), sketch_vector(finding.reference.content.summary)
    if a is None or b is None or finding.difference.special or finding.value.content.size < 4:
        return None
    return factor_between(a, b, unexplained)


def factor_between(a: NDArray[np.float64], b: NDArray[np.float64], unexplained: float) -> float | None:
    """The same, for two sketches."""
    if not b.any():
        return None
    factor = float(a @ b / (b @ b))
    return factor if np.linalg.norm(a - factor * b) < unexplained * np.linalg.norm(a - b) else None


def is_plainly_scaled(finding: Finding) -> bool:
    """Many elements are off by one large factor. In a tensor that a few elements dominate, that can be chance."""
    reference = finding.reference
    if not 0.2 < finding.difference.error < math.inf or not reference.norm:
        return False
    return not is_dominated(reference) and constant_factor(finding, 0.3) is not None


def is_dominated(value: Value) -> bool:
    """A few elements make up its norm, so that its relative error says little about the others."""
    return max(abs(value.min or 0), abs(value.max or 0)) > (value.norm or math.inf) / 4


def is_reordered(finding: Finding, unit: float) -> bool:
    a, b = finding.value, finding.reference
    if not a.norm or not b.norm or a.shape != b.shape or not (a.content.summary.sketch and b.content.summary.sketch):
        return False
    tolerance = 4 * (finding.input_error + unit)
    largest = max(abs(b.min or 0), abs(b.max or 0))
    pairs = ((a.min, b.min, largest), (a.max, b.max, largest), (a.norm, b.norm, b.norm / 4))
    close = all(abs((x or 0) - (y or 0)) <= tolerance * size for x, y, size in pairs)
    same_mean = abs((a.mean or 0) - (b.mean or 0)) <= tolerance * b.norm / math.sqrt(b.content.size) / 4
    return close and same_mean and finding.difference.error > 8 * tolerance
