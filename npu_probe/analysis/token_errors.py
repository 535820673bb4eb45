"""How far each token's row is from the other run's. One wrong token among thousands hardly moves a tensor's norm."""

import contextlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_probe.layouts.derived import numbers
from npu_probe.layouts.tokens.rows import TokenRows
from npu_probe.storage.records import Content
from npu_probe.summary import rows as fields

_CHUNK = 2**20  # elements


class TokenErrors(NamedTuple):
    """For each token, norms over its elements that are neither masks nor NaN or Inf."""

    absolute: NDArray[np.float64]  # of the difference
    norms: NDArray[np.float64]  # the larger of the two
    has_other_gaps: NDArray[np.bool_]  # the runs leave out other elements

    @property
    def relative(self) -> NDArray[np.float64]:
        """A small row holds the rounding of ordinary terms that have cancelled, so it counts as one of usual size."""
        sizes = self.norms[self.norms > 0]
        with np.errstate(invalid="ignore"):  # a sketch's norm can overflow
            found = self.absolute / np.maximum(self.norms, np.median(sizes) if sizes.size else 1.0)
        return np.nan_to_num(found, nan=1.0)


def on_shared_tokens(target: Content, reference: Content) -> tuple[Content, Content] | None:
    """Both without the tokens that one lacks, as a run lacks the logits of most of its prompt. None if none is left."""
    if not (isinstance(target, TokenRows) and isinstance(reference, TokenRows)):
        return target, reference
    both = target.present & reference.present
    if not both.any():
        return None
    a, b = (each if np.array_equal(both, each.present) else each.restricted(both) for each in (target, reference))
    return a, b


def kept(content: Content) -> contextlib.AbstractContextManager[None]:
    return content.kept() if isinstance(content, TokenRows) else contextlib.nullcontext()


def token_errors(target: Content, reference: Content, factors: tuple[float, float]) -> TokenErrors | None:
    """For two real values of the shape `[1, tokens, ...]`, each times its factor. None if the dumps do not tell."""
    count = target.line.shape[1]
    if target.saved and reference.saved:
        a, b = (numbers(each).reshape(count, -1) for each in (target, reference))
        chunks = np.array_split(np.arange(count), min(count, -(-a.size // _CHUNK)))
        return TokenErrors(
            *map(np.concatenate, zip(*(_of_rows(a[rows], b[rows], factors) for rows in chunks), strict=True))
        )
    if not (isinstance(target, TokenRows) and isinstance(reference, TokenRows)):
        return None
    a, b = target.sketches(), reference.sketches()
    return errors_of_sketches(a, b, factors) if a.shape == b.shape else None


def errors_of_sketches(a: NDArray[np.floating], b: NDArray[np.floating], factors: tuple[float, float]) -> TokenErrors:
    """For two arrays of the shape `[tokens, rows of each, fields]`."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    a[..., : fields.NANS] *= factors[0]
    b[..., : fields.NANS] *= factors[1]
    with np.errstate(invalid="ignore", over="ignore"):  # a norm can have overflowed
        apart = np.nan_to_num(a - b) ** 2
    bound = apart[..., fields.NORM : fields.NANS].max(-1)  # the norm and the extremes differ by no more than the rows
    squares = np.maximum(apart[..., : fields.SUMS].sum(-1), bound).sum(-1)
    larger = np.maximum(*(np.linalg.norm(each[..., fields.NORM], axis=1) for each in (a, b)))
    return TokenErrors(np.sqrt(squares), larger, (a != b)[..., fields.NANS :].any((1, 2)))


def _of_rows(a: NDArray[np.floating], b: NDArray[np.floating], factors: tuple[float, float]) -> TokenErrors:
    mine, theirs = fields.covered(a), fields.covered(b)
    x, y = (np.where(mine & theirs, each, 0).astype(np.float64) * by for each, by in zip((a, b), factors, strict=True))
    norms = [np.sqrt(np.einsum("ij,ij->i", each, each)) for each in (x - y, x, y)]
    return TokenErrors(norms[0], np.maximum(norms[1], norms[2]), (mine != theirs).any(1))
