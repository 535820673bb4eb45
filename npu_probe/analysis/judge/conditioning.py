"""How much error an operator's result may hold, given the errors of its inputs.

Relative errors mostly just add up. These rules cover the operators that by nature cancel, amplify or jump.
Each gives a typical absolute error; the caller adds the margin.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from npu_probe.analysis.judge.rounding import share_that_jumps
from npu_probe.numerics.dtypes import UNITS
from npu_probe.numerics.operators import MATRIX_PRODUCTS, STEPPING, base_name, is_built_in


class Operand(NamedTuple):
    shape: tuple[int, ...]
    norm: float
    largest: float
    error: float  # relative, one rounding included

    @property
    def size(self) -> int:
        return max(1, math.prod(self.shape))

    @property
    def absolute(self) -> float:
        return self.error * self.norm

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size)


Rule = Callable[[Sequence[Operand], Operand], float]
_RULES: dict[str, Rule] = {}


def expected_error(op: str, inputs: Sequence[Operand], result: Operand) -> float:
    """The absolute error that rounding alone would typically leave in `result`."""
    plain = max([result.error, *(operand.error for operand in inputs)]) * result.norm
    name = base_name(op)
    rule = attention if "attention" in name else _RULES.get(name) if is_built_in(op) else None
    return max(plain, rule(inputs, result)) if rule and inputs else plain


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _total(inputs: Sequence[Operand]) -> float:
    return math.hypot(*(operand.error for operand in inputs))


@_rule(
    "add sub rsub lerp where masked_fill clamp clamp_min clamp_max maximum minimum relu relu6 hardtanh leaky_relu "
    "gelu silu mish elu hardswish softplus tanh sigmoid erf tril triu cumsum log1p"
)
def passes_absolute_error(inputs: Sequence[Operand], result: Operand) -> float:
    """The result can be far smaller than the inputs, and keep all their error."""
    return math.hypot(*(x.absolute * math.sqrt(max(1.0, result.size / x.size)) for x in inputs))


@_rule("sin cos")
def turns(inputs: Sequence[Operand], result: Operand) -> float:
    """A large angle's absolute error is the result's. Angles must be kept wide, so only float32's rounding counts."""
    return min(inputs[0].error, UNITS["float32"]) * inputs[0].norm


@_rule(
    "slice select narrow split split_with_sizes chunk unbind index index_select gather embedding diagonal "
    "as_strided masked_select max min amax amin topk sort max_pool2d_with_indices nll_loss_forward"
)
def selects(inputs: Sequence[Operand], result: Operand) -> float:
    """The chosen elements can be small ones, or those that are furthest off."""
    source = inputs[0]
    return source.absolute * min(1.0, 2 * math.sqrt(result.size / source.size))


@_rule("sum index_add index_put scatter_add embedding_dense_backward")
def sums(inputs: Sequence[Operand], result: Operand) -> float:
    """Errors that are alike add up faster than independent ones, even where the values cancel."""
    return max(x.absolute * math.pow(max(1.0, x.size / result.size), 0.25) for x in inputs)


@_rule("mean avg_pool2d adaptive_avg_pool2d")
def averages(inputs: Sequence[Operand], result: Operand) -> float:
    return sums(inputs, result) * min(1.0, result.size / inputs[0].size)


@_rule("mul addcmul")
def multiplies(inputs: Sequence[Operand], result: Operand) -> float:
    """Where one factor is small and the other is large, the product has an error but no size."""
    factors = inputs[-2:]
    product = _total(factors) * math.prod(x.rms for x in factors) * math.sqrt(result.size) if len(factors) == 2 else 0
    return product + sum(x.absolute for x in inputs[:-2])


@_rule(" ".join(["convolution conv2d", *MATRIX_PRODUCTS]))
def contracts(inputs: Sequence[Operand], result: Operand) -> float:
    """Judged at the size that the result would have if nothing cancelled more than by chance."""
    factors = sorted(inputs, key=lambda x: (len(x.shape), x.size))[-3:]
    if len(factors) == 3 and len(factors[0].shape) == len(factors[1].shape):  # any two may have made the result
        return max(
            contracts(factors[:n] + factors[n + 1 :], result)
            for n in range(3)
            if factors[n].size == result.size or n == 0
        )
    if len(factors) < 2:
        return 0.0
    a, b = factors[-2:]
    depth = math.sqrt(a.size * b.size / result.size) if len(a.shape) != 3 else a.shape[-1]
    return _total([a, b]) * a.rms * b.rms * math.sqrt(result.size * max(1.0, depth))


@_rule("matmul_backward")
def contracts_with_gradient(inputs: Sequence[Operand], result: Operand) -> float:
    """Each result is the gradient of one factor: the product of the incoming gradient and the other factor."""
    if len(inputs) != 3:
        return 0.0
    gradient, left, right = inputs
    terms = gradient.size * left.shape[-1]
    others = [other for own, other in ((left, right), (right, left)) if own.shape == result.shape] or [left, right]
    return max(_total([gradient, other]) * gradient.rms * other.rms * math.sqrt(terms) for other in others)


@_rule("convolution_backward")
def contracts_backward(inputs: Sequence[Operand], result: Operand) -> float:
    """Its three results are the gradients of the input, the weight and the bias."""
    if len(inputs) != 3 or len(result.shape) == 1:
        return sums(inputs[:1], result)
    gradient, image, weight = inputs
    factor, terms = (
        (weight, weight.size / max(1, image.shape[1]))
        if result.shape == image.shape
        else (image, gradient.size / max(1, gradient.shape[1]))
    )
    return _total([gradient, factor]) * gradient.rms * factor.rms * math.sqrt(result.size * terms)


@_rule("softmax safe_softmax log_softmax exp expm1 exp2 logsumexp")
def exponentiates(inputs: Sequence[Operand], result: Operand) -> float:
    """An absolute error in an exponent is a relative error in the result, and the largest exponents count most."""
    x = inputs[0]
    return x.error * math.sqrt(x.rms * max(x.rms, min(x.largest, 100.0))) * result.norm


def attention(inputs: Sequence[Operand], result: Operand) -> float:
    """The scores are hidden, so their size is estimated from the largest two operands."""
    operands = [x for x in inputs if len(x.shape) >= 3]
    if len(operands) < 3:
        return 0.0
    first, second = sorted((x.rms for x in operands[:4]), reverse=True)[:2]
    score = first * second * operands[0].shape[-1] ** 0.25
    return _total(inputs) * max(2.0, score) * result.norm


@_rule(
    "softmax_backward_data log_softmax_backward_data tanh_backward sigmoid_backward gelu_backward silu_backward "
    "native_layer_norm layer_norm native_group_norm native_batch_norm native_batch_norm_legit batch_norm "
    "native_layer_norm_backward native_group_norm_backward native_batch_norm_backward var std var_mean pow"
)
def cancels_inside(inputs: Sequence[Operand], result: Operand) -> float:
    """They subtract a mean or have a steep slope somewhere. Their reductions can cancel to nothing."""
    first = inputs[0]
    reduced = result.size < first.size and len(inputs) > 1
    return max(3 * _total(inputs) * result.norm, _total(inputs) * first.norm if reduced else 0.0)


@_rule(
    "div reciprocal rsqrt sqrt log log2 log10 tan "
    "linalg_inv_ex linalg_solve_ex linalg_pinv linalg_cholesky_ex linalg_det prod cumprod"
)
def has_pole(inputs: Sequence[Operand], result: Operand) -> float:
    """Near a pole, a share of the elements as large as the inputs' error is wrong altogether."""
    return 0.5 * math.sqrt(_inherited(inputs, result)) * result.norm


@_rule(" ".join(["addcdiv fused_adam fused_adamw", *STEPPING]))
def jumps(inputs: Sequence[Operand], result: Operand) -> float:
    """Step functions, and updates that divide a gradient by its own size."""
    return share_that_jumps(_inherited(inputs, result), result.size, result.largest / result.norm) * result.norm


def _inherited(inputs: Sequence[Operand], result: Operand) -> float:
    return max(0.0, _total(inputs) - result.error * math.sqrt(len(inputs)))
