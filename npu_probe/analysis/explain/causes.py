"""Names the cause of a finding where the dumps show it. Each rule claims only what was measured."""

import math
from collections.abc import Callable

from npu_probe.analysis import calls
from npu_probe.analysis.distance import Distance, Special, constant_factor, largest
from npu_probe.analysis.explain.facts import Facts, allocation_of, has_nonfinite, reads_gradients
from npu_probe.analysis.explain.places import Place
from npu_probe.analysis.explain.tokens import describe_flip
from npu_probe.analysis.judge.outcomes import Evidence, Finding
from npu_probe.analysis.judge.rounding import is_unrelated
from npu_probe.analysis.judge.settings import differing_settings
from npu_probe.numerics.dtypes import UNITS
from npu_probe.numerics.nonfinite import counts
from npu_probe.numerics.operators import allocates, drops_out
from npu_probe.storage import format as fmt
from npu_probe.storage.geometry import is_row_major
from npu_probe.storage.records import Record, Value
from npu_probe.summary.model import has_only_statistics

Cause = tuple[str, str]  # a stable code, and a sentence
_Rule = Callable[[Facts, Finding, Place], Cause | None]
_RULES: list[_Rule] = []  # the first that applies is taken


def cause_of(facts: Facts, finding: Finding, place: Place) -> Cause:
    found = (cause for rule in _RULES if (cause := rule(facts, finding, place)))
    return next(found, None) or ("computation", _plainly_wrong(facts, finding, place.record))


def _rule(rule: _Rule) -> _Rule:
    _RULES.append(rule)
    return rule


@_rule
def _known_to_judge(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    value, other = finding.values
    if finding.evidence is Evidence.COLLECTIVE:
        given = [(a, b) for a, b in facts.pairs[finding.record].inputs if a and a.status == fmt.MEASURED]
        agrees = given and all(facts.judgement.outcome(*port).passed for port in given)
        start = "This rank's input agrees: the" if agrees else "The"
        return "collective", f"{start} difference came from another rank, or in transit."
    if finding.evidence is Evidence.NARROWED:
        dtypes = f"{value.dtype} against {other.dtype}"
        return (
            "precision",
            f"The buffer {value.name or value.path} is {dtypes}, in runs that are otherwise of one dtype.",
        )
    flip = describe_flip(facts, finding)
    return ("flip", flip) if flip else None


@_rule
def _nonfinite(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    (value, other), record = finding.values, place.record
    if finding.distance.special is not Special.NONFINITE or (finding.at_input and record is finding.record):
        return None
    made = next((each for each in record.outputs if has_nonfinite([each])), value)
    if any(has_only_statistics(each.content.summary) for each in (made, other)):
        return "nonfinite", f"It gave {_counts(made)}; the reference has {_counts(other)}."
    if made.inf_count and not made.nan_count and not other.inf_count:
        return "overflow", f"{made.inf_count} elements overflowed {made.dtype}; the reference's are finite."
    mine, theirs = (f"{each.nan_count} NaN and {each.inf_count} Inf" for each in (made, other))
    stale = [v.path for v in record.inputs if v.nan_count and v.content not in facts.passed]
    source = f" Its input `{stale[0]}` holds NaN already." if stale else ""
    return "nonfinite", f"It gave {mine}; the reference has {theirs}.{source}"


@_rule
def _narrower_dtype(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    record = place.record
    theirs = facts.measured.pairing.reference_operators.get(record, [])
    values = [*finding.values, *record.outputs, *record.inputs, *(v for op in theirs for v in op.outputs)]
    coarse = max((each.dtype for each in values), key=lambda dtype: UNITS.get(dtype, 0))
    is_entitled = record.module in facts.measured.precision.quantised
    if facts.unit < UNITS.get(coarse, 0) and finding.distance.error < 8 * UNITS[coarse] and not is_entitled:
        return "precision", f"It drops to {coarse}, while the rest of the run keeps more precision."
    return None


@_rule
def _unrecorded_write(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    (value, other), record = finding.values, place.record
    if record.inputs and all(each.status == fmt.DEFERRED and each.producer is None for each in record.inputs):
        return "input", "Its input differs already, and no recorded call made it."
    # A kernel may also have written just what the memory held before.
    if fmt.UNINITIALISED in (value.status, other.status) and is_unrelated(finding.distance):
        side = "It" if value.status == fmt.UNINITIALISED else "The reference"
        return "unseen_write", f"{side} leaves `{value.path}` as `empty` allocated it: nothing wrote to it."
    is_earlier = record is not finding.record
    read_it_last = (
        is_earlier and record.kind == "op" and any(v.content is value.content.replaces for v in record.inputs)
    )
    if read_it_last or fmt.UNDECLARED in (*record.flags, *facts.partner(record).flags):
        return "undeclared_write", f"It changed `{value.path}`, and its schema does not say that it writes there."
    is_changed = value.content.replaces is not None or (other.content.replaces is not None and not is_earlier)
    if is_changed and not _is_kernels(finding):
        return "unseen_write", f"`{value.path}` was changed before this, by code that is no recorded call."
    return None


@_rule
def _given(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    value, other = finding.values
    if place.record is not finding.record or not finding.at_input or _is_kernels(finding):
        return None
    shapes = f": shape {list(value.shape)} against {list(other.shape)}" if value.shape != other.shape else ""
    if value.role in ("parameter", "buffer"):
        return "weight", f"The {value.role} {value.name or value.path} differs{shapes}."
    if value.producer in facts.operators:
        return None
    if place.record.kind == "value":
        return "result", f"The saved `{value.path}` differs{shapes}. Record with level='mix' to see what made it."
    return "input", f"Its input `{value.path}` differs already{shapes}, and no recorded call made it."


@_rule
def _setting(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    record, kinds = place.record, dict[str, str]()
    for each in (record.forward, record) if record.kind == "module" else (record, record.parent):
        if each is not None and (settings := differing_settings(each, facts.partner(each))[:3]):
            kind = "argument" if each.kind == "op" or each.phase == "optimizer" else "attribute"
            kinds.setdefault(", ".join(map(str, settings)), kind)
    sentences = " ".join(f"Different {kind}: {text}." for text, kind in kinds.items())
    return (next(iter(kinds.values())), sentences) if kinds else None


@_rule
def _last_bits(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    is_bits = finding.evidence is Evidence.BITS
    return ("bits", "Its result differs in the last bits, as rounding would.") if is_bits else None


@_rule
def _random(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    ops = place.region or [place.record]
    if any("random" in op.flags and ("attention" not in op.op or drops_out(op.arguments)) for op in ops):
        return "random", "It draws random numbers, and the two runs drew different ones. Seed both, or use eval()."
    return None


@_rule
def _layout(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    """Only if the result has the right values in the wrong order, or the reference's input was contiguous."""
    record, pair = place.record, facts.pairs.get(place.record)
    for mine, theirs in pair.inputs if pair and pair.certain else [(each, None) for each in record.inputs]:
        is_telling = (theirs and not _is_strided(theirs)) or _is_reordered(facts, finding)
        if record.kind == "op" and mine and _is_strided(mine) and is_telling:
            return "noncontiguous", f"Its input `{mine.path}` is not contiguous (strides {list(mine.stride)})."
    return None


@_rule
def _pattern(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    distance, (value, other) = finding.distance, (each.content for each in finding.values)
    if distance.special:
        return None
    if not (distance.target_norm and distance.reference_norm) and value.size > 1:
        whose = "The" if distance.reference_norm else "The reference's"
        return "scale", f"{whose} result is all zeros."
    unexplained = min(0.3, 0.1 + 2 * finding.input_error / (distance.error or 1.0))
    mine, theirs = facts.measured.distances.factors(value, other)
    factor = constant_factor(value, other, unexplained)
    if factor is not None and (mine == theirs or abs(factor * mine / theirs - 1) > distance.error / 2):
        return "scale", f"The result is the reference's times {factor * mine / theirs:.3g}."
    if (scale := facts.measured.loss_scale) and distance.resize > 0.9 and reads_gradients(place.record):
        return "scale", f"{scale.sentence}, and this works on the gradients before the scale is divided out."
    if _is_reordered(facts, finding) or (place.record not in facts.pairs and _only_reorders(place.record)):
        return "order", "The result seems to hold the reference's values in another order."
    return None


@_rule
def _other_operators(facts: Facts, finding: Finding, place: Place) -> Cause | None:
    (value, other), record = finding.values, place.record
    if finding.distance.special is Special.SHAPE:
        return "shape", f"Shape {list(value.shape)} against {list(other.shape)}."
    lone = facts.measured.pairing.reference_operators
    if record.kind == "op" and record not in facts.pairs and not allocates(record.op):
        theirs = lone.get(record.parent, []) if record.parent else []
        return "operators", f"The reference does not run this operator here.{_listed(' It runs', theirs)}"
    theirs = [op for op in lone.get(record, []) if not calls.is_transparent(op)]
    if theirs and not calls.is_described(record) and not allocation_of(value.content):
        return "operators", _listed("Only the reference runs", theirs)
    return None


def _plainly_wrong(facts: Facts, finding: Finding, record: Record) -> str:
    """What is left to say where no rule applies."""
    pair = facts.pairs.get(record)
    ports = [(a, b) for a, b in pair.inputs if not (a and a.status in calls.HOLDS_NO_DATA)] if pair else []
    outcomes = [(a or b, facts.judgement.outcome(a, b)) for a, b in ports]
    unshown = [value for value, outcome in outcomes if value and (not outcome.passed or outcome.allowed == math.inf)]
    how = "by more than rounding explains"
    if finding.evidence is Evidence.CHOICE:
        how = f"in {finding.detail} places, more than the error of its scores explains"
    kernel = " A kernel that the dispatcher does not see wrote it." * bool(allocation_of(finding.values[0].content))
    if not ports or (unshown and not allocates(record.op)):
        named = f" Its input `{unshown[0].path}` could not be shown to agree." if unshown else ""
        return f"Its result differs {how}.{named}{kernel}"
    is_parent = finding.at_input and record is finding.record.parent
    own = f"what its own code passes to {finding.record.module}" if is_parent else "its result"
    return f"Its inputs agree and {own} does not, {how}.{kernel}"


def cause_of_update(facts: Facts, finding: Finding) -> Cause:
    """For a finding in a step of an optimizer."""
    (value, other), name, distance = finding.values, finding.parameter, finding.distance
    detail = f"The update of {name} {_how_it_differs(distance)}."
    if finding.evidence is Evidence.SETTING:
        cause, detail = _setting(facts, finding, Place(finding.record, [], [])) or ("update", detail)
        steps = [op for op in facts.operators.values() if op.phase == "optimizer"]
        extra = [op for op in steps if op not in facts.pairs and not calls.is_transparent(op)]
        if extra and any(op in facts.pairs and not calls.is_transparent(op) for op in steps):
            return "operators", f"{detail} {_listed('Only the target runs', extra)}"
        return cause, detail
    if finding.evidence is Evidence.BITS:
        return "bits", f"{name} has other bits after the update."
    if finding.at_input and value.role == "parameter":
        return "weight", f"The parameter {name} differs."
    if finding.at_input:
        is_scaled = distance.resize > 0.8 * min(1.0, distance.absolute / (distance.norm or 1.0))
        when = "when the optimizer gets it, as after wrong clipping or unscaling"
        return "scale" if is_scaled else "gradient", f"The gradient of {name} {_how_it_differs(distance)} {when}."
    if distance.special is Special.NONFINITE:
        return "nonfinite", f"The update leaves {_counts(value)} in {name}; the reference has {_counts(other)}."
    if finding.input_error < distance.error / 8 and distance.target_norm and not _is_multiple(distance):
        detail += " Its gradient is much closer, so look at the optimizer's state."
    return "update", detail


def _how_it_differs(distance: Distance) -> str:
    mine, theirs = distance.target_norm, distance.reference_norm
    if distance.special or not (mine or theirs):
        return "differs"
    if not (mine and theirs):
        return f"is lost in the {'reference' if mine else 'target'}"
    if distance.resize > 0.8:  # an estimated distance then says nothing of the direction
        return f"is {mine / theirs:.3g} times as large as the reference's"
    if mine**2 + theirs**2 - distance.absolute**2 < -1.6 * mine * theirs:  # a cosine below -0.8
        return "has the opposite direction"
    return f"is {mine / theirs:.3g} times the reference's" if _is_multiple(distance) else f"is {distance.error:.0%} off"


def _is_multiple(distance: Distance) -> bool:
    mine, theirs = distance.target_norm, distance.reference_norm
    return distance.absolute < 1.1 * abs(mine - theirs) or distance.absolute > 0.9 * (mine + theirs)


def _is_reordered(facts: Facts, finding: Finding) -> bool:
    """Whether the statistics agree, as far as the inputs' error lets them, though the values are far apart."""
    a, b = finding.values
    if not a.norm or not b.norm or a.shape != b.shape or not (a.content.summary.sketch and b.content.summary.sketch):
        return False
    tolerance, peak = 4 * (finding.input_error + facts.unit), largest(b.content.summary)
    rms = b.norm / math.sqrt(b.content.size)
    pairs = ((a.min, b.min, peak), (a.max, b.max, peak), (a.norm, b.norm, b.norm / 4), (a.mean, b.mean, rms / 4))
    is_close = all(abs((x or 0) - (y or 0)) <= tolerance * size for x, y, size in pairs)
    return is_close and finding.distance.error > 2 * tolerance


def _only_reorders(op: Record) -> bool:
    if op.kind != "op" or len(op.inputs) != 1 or len(op.outputs) != 1 or calls.is_transparent(op):
        return False
    a, b = op.inputs[0], op.outputs[0]
    is_alike = (a.shape, a.min, a.max) == (b.shape, b.min, b.max) and math.isclose(
        a.norm or 0, b.norm or 1, rel_tol=1e-5
    )
    return is_alike and a.fingerprint != b.fingerprint


def _is_kernels(finding: Finding) -> bool:
    """Whether, in either run, a kernel that the dispatcher does not see wrote the value into fresh memory."""
    return any(allocation_of(value.content) for value in finding.values)


def _is_strided(value: Value) -> bool:
    return len(value.stride) == len(value.shape) and not is_row_major(value.shape, value.stride)


def _counts(value: Value) -> str:
    return counts([value.content.summary]) or "no NaN or Inf"


def _listed(start: str, ops: list[Record]) -> str:
    computing = [op for op in ops if not calls.is_transparent(op)]
    names = list(dict.fromkeys(op.op for op in computing or ops))
    return f"{start} {', '.join(names[:4])}{' and more' * (len(names) > 4)}." if names else ""
