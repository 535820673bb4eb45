"""Judges an activation, or its gradient, at the edge of a module.

What a module's own code makes, be it its result or a child's input, is held against the measured error of all that this
code could read. So the module is the *maker* of both, and a finding at a child's input is the maker's.
"""

import math
from dataclasses import replace

from npu_probe.analysis import calls, thresholds
from npu_probe.analysis.distance import OTHER_SHAPE, Distance, Special, factor_between, is_reshaped
from npu_probe.analysis.judge import flips, rounding
from npu_probe.analysis.judge.module_call import ModuleCall
from npu_probe.analysis.judge.outcomes import AFTER_FLIP, DRAWN, Doubt, Evidence, Finding, Kind, Outcome, only_noise
from npu_probe.analysis.judge.rounding import Expected
from npu_probe.analysis.judge.settings import decisive_settings
from npu_probe.analysis.judge.state import CLEAN, UNRELATED, Flow, State, confirms
from npu_probe.analysis.pair.records import Pair
from npu_probe.numerics.dtypes import is_discrete
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Value
from npu_probe.summary.model import sketch_vector

_UNMEANT = (Doubt.PADDING, Doubt.UNINITIALISED)  # differences in elements that mean nothing
_UNEXPLAINED = 0.1  # the share of a change that a constant factor may leave over


def judge_edge(
    state: State, maker: ModuleCall, call: ModuleCall, value: Value, other: Value, is_late: bool = False
) -> Flow:
    """Judges a value that `maker`'s own code made. It is an input of `call`, or a result if that is the maker.

    A `late` one is the gradient of a result from which the call computed others, and partly the call's own work.
    """
    following = state.measured.following
    if (
        following is None
        or is_late
        or not (call.is_followed and following.takes(call.paired, value, other, maker is call))
    ):
        return _judge(state, maker, call, value, other, is_taken=False)
    flow = _judge(state, maker, call, value, other, is_taken=True)
    if flow.suspect is not None:  # held at an edge that was not followed, and no later one can tell now
        state.report(flow.suspect)
    if maker.pair is None and is_discrete(value.dtype):
        state.drift.tokens[value.path] = (value if following.follower else other).content
    if flow.flip is not None and flow.error and is_discrete(value.dtype):
        state.judgement.followed_flips.append(flow.flip)
        if maker.pair is not None:  # its own code goes on with its own choice
            maker.error, maker.flip, maker.rerouted = max(maker.error, thresholds.OWN_CHOICE), flow.flip, True
    for reader in (call if maker is not call else call.outer, maker):
        if reader is not None:
            reader.given = [*reader.given[-3:], (value if following.follower else other).content]
    state.flows[value.content] = CLEAN
    return CLEAN


def _judge(state: State, maker: ModuleCall, call: ModuleCall, value: Value, other: Value, is_taken: bool) -> Flow:
    """If a follower has `taken` the leader's value, no later value can show what a difference here would have done."""
    at_input, key = maker is not call, (value.content, other.content)
    traced = state.flows.get(value.content, CLEAN)
    if key in state.at_edges and (traced.suspect is None or at_input):
        return traced
    state.at_edges.add(key)
    pair = call.paired
    distance = state.measure(pair.target, value, other)
    if not at_input and maker.is_root and is_reshaped(*key) and not value.written:
        distance = OTHER_SHAPE
    if distance is None:
        return _unmeasured(state, maker, call, value, other, traced)
    if distance.identical:
        return CLEAN
    if is_leftovers(state, pair, value, other, distance) if at_input else _keeps_leftovers(state, pair, value):
        if at_input and maker.pair is not None and not is_new_memory(value):  # unless the call reads it all
            call.suspect = state.finding(pair.target, value, other, distance, Outcome(Kind.OVER), maker.error)
            call.suspect.at_input = True
        return state.accept_leftovers(value, other, distance)
    if value.content in state.drawn:
        return state.accept(
            value, other, Outcome(Kind.WITHIN, DRAWN, 0.0 if is_taken else distance.symmetric, math.inf)
        )
    if call.only_noise and not at_input and not distance.special:
        return state.accept(value, other, only_noise(distance.symmetric))
    is_real = not is_discrete(value.content.line.dtype) or pair.target.module in state.measured.precision.quantised
    if is_real or distance.special or not distance.absolute:
        outcome = state.weigh(pair.target, value, other, distance, expected_at_edge(state, maker, value, other))
    else:
        outcome = Outcome(Kind.OVER, "", distance.symmetric)
    if maker.pair is None and not maker.is_backward and thresholds.LEAST_CEILING < outcome.error <= outcome.allowed < 1:
        outcome = outcome._replace(kind=Kind.UNCHECKED)  # earlier steps may have left that much, or the data differs
    if outcome.allowed < math.inf and is_real and not distance.special:
        _note_added(state, maker, outcome.error)
    finding = _objection(state, maker, call, value, other, distance, outcome)
    if state.measured.exact and finding is not None:
        return state.demand_bits(traced.suspect or finding, outcome, value, other)

    def matters() -> bool:
        return is_taken or not at_input or has_effect(state, maker.pair or pair, distance)

    suspect = traced.suspect
    if suspect and confirms(distance, suspect) and (suspect.evidence is Evidence.COLLECTIVE or matters()):
        return state.blame(suspect, value, other, distance)
    if finding is None:
        if not maker.is_backward and maker.error and is_real and maker.shows_step(*key):
            maker.step_error = maker.error
        return state.accept(value, other, outcome, maker.flip or traced.flip)
    is_choice = not (is_real or finding.distance.special) and matters()
    flow = _accept_choice(state, maker, finding, traced) if is_choice else None
    return flow or _accept_padded(state, maker, finding) or _settle(state, maker, call, finding, is_taken)


def expected_at_edge(state: State, maker: ModuleCall, value: Value, other: Value) -> Expected:
    """What rounding would leave in a value that the maker's own code made."""
    error, hops, precision = maker.error, maker.hops, state.measured.precision
    if not maker.complete:
        traced = state.flows.get(value.content)
        error, hops = traced[:2] if traced is not None else (maker.traced, hops)
    if maker.pair is not None and not maker.is_backward:  # it may keep a cache, with the errors of earlier calls
        module = maker.pair.target.module
        error = max(error, state.drift.modules.get(module, 0.0))
        maker.unit = precision.unit_in(module, error, maker.pair.same_operators)
    expected, following = maker.expected(precision, value.content, error, hops), state.measured.following
    if following is not None and maker.is_followed and value.content.size >= thresholds.FEW_ELEMENTS:
        return maker.sharpened(expected, (other if following.follower else value).content, error)
    return expected


def _note_added(state: State, maker: ModuleCall, error: float) -> None:
    """For the ranking. Errors that are independent add up in their squares."""
    if maker.pair is not None and error > maker.activation_error:
        key, added = (maker.pair.target.module, maker.pair.target.line.phase), state.judgement.added
        added[key] = max(
            added.get(key, 0.0), math.sqrt(min(error, UNRELATED) ** 2 - min(maker.activation_error, UNRELATED) ** 2)
        )


def has_effect(state: State, pair: Pair, distance: Distance) -> bool:
    """Whether a difference inside a call, or in its inputs, leaves more than a trace in its results."""
    found = [a and b and state.measured.distances.between(a.content, b.content) for a, b in pair.outputs]
    trace = thresholds.NO_EFFECT * min(distance.symmetric, 1.0)
    return not found or not all(each and each.symmetric <= trace for each in found)


def is_leftovers(state: State, pair: Pair, value: Value, other: Value, distance: Distance) -> bool:
    """Whether an input is a cache or an `out` argument that held unrelated values before the call wrote to it."""
    if len(value.shape) < 2 or value.role == "parameter" or not rounding.is_unrelated(distance):
        return False
    if fmt.UNINITIALISED in (value.status, other.status) or (is_new_memory(value) and value.written):
        return True
    for mine, theirs in pair.outputs:
        is_written = mine and mine.written and mine.path == value.path and value.written and other.written
        if mine and (is_written or mine.content.replaces is value.content):
            return theirs is None or not _is_carried_on((value, other), (mine, theirs))
    return False


def is_new_memory(value: Value) -> bool:
    """Whether it comes straight from `empty`. On a device, nothing shows that no kernel has written it since."""
    is_unverified = value.status == fmt.UNVERIFIED and not calls.is_filled_by_index(value.content)
    return is_unverified or value.status == fmt.UNINITIALISED


def _is_carried_on(before: tuple[Value, Value], after: tuple[Value, Value]) -> bool:
    """Whether a write has computed with the old values: it left only NaN, or it scaled their difference."""
    if any(value.nan_count == value.content.size for value in after):
        return True
    a, b, c, d = (sketch_vector(value.content.summary) for value in (*before, *after))
    if a is None or b is None or c is None or d is None:
        return False
    return factor_between(c - d, a - b, _UNEXPLAINED) is not None and math.dist(c - d, a - b) > 1e-4 * math.dist(a, b)


def _keeps_leftovers(state: State, pair: Pair, result: Value) -> bool:
    """Whether a result is such a cache after the write, and the call has another result that is judged."""
    if not (result.written and any(v and not v.written for v, _ in pair.outputs)):
        return False
    return any(v and v.written and v.path == result.path and v.content in state.leftovers for v, _ in pair.inputs)


def _unmeasured(state: State, maker: ModuleCall, call: ModuleCall, value: Value, other: Value, traced: Flow) -> Flow:
    if maker is call and (value.status == fmt.UNINITIALISED) != (other.status == fmt.UNINITIALISED):
        finding = Finding(call.paired.target, value, other, Distance(1.0, 1.0, 1.0), maker.error, time=state.time)
        return state.blame(finding, value, other, finding.distance)
    if traced.suspect is not None and traced.suspect.certain:
        state.report(traced.suspect)
    if value.content in state.flows:
        return traced._replace(suspect=None)
    is_measured = calls.is_measured(value) and calls.is_measured(other)
    return Flow(0.0 if is_measured else maker.error, maker.hops + 1, flip=maker.flip)


def _objection(
    state: State, maker: ModuleCall, call: ModuleCall, value: Value, other: Value, distance: Distance, outcome: Outcome
) -> Finding | None:
    """A finding, if the error is too large, or if the two makers are set up differently."""
    is_setting = _is_set_otherwise(state, maker, value)
    if outcome.kind is Kind.WITHIN and not (is_setting or state.measured.exact):
        return None
    distance = OTHER_SHAPE if is_reshaped(value.content, other.content) else distance
    finding = state.finding(call.paired.target, value, other, distance, outcome, maker.error)
    finding.at_input = maker is not call
    if is_setting:
        finding.evidence, finding.doubt = Evidence.SETTING, None
    if value.status == fmt.UNVERIFIED and value.content.replaces is None and calls.is_filled_by_index(value.content):
        finding.doubt = Doubt.UNINITIALISED
    return finding


def _is_set_otherwise(state: State, maker: ModuleCall, value: Value) -> bool:
    """Whether an attribute or a formula differs that may have acted. The same operators tell by their arguments."""
    pair = maker.pair
    if pair is not None and pair.other_activation:
        return True
    if pair is None or pair.target.line.arguments == pair.reference.line.arguments:
        return False
    if (pair.same_operators and value.content.replaces is None) or maker.inherited or maker.rerouted:
        return False
    return bool(decisive_settings(pair.target, pair.reference, state.least_setting))


def _settle(state: State, maker: ModuleCall, call: ModuleCall, finding: Finding, is_taken: bool) -> Flow:
    """Reports a difference, or holds it as a suspect where a later edge may show that it is harmless."""
    (value, other), distance = finding.values, finding.distance
    if (maker.forward or maker).has_drawn and not rounding.is_gross(distance) and finding.evidence is Evidence.ERROR:
        finding.doubt = Doubt.RANDOM
    if is_taken or _outgrows_padding(maker, distance):
        suspect, must_report = finding, True
    elif finding.at_input:
        suspect, must_report = _suspect_at_input(state, maker, call, finding)
    else:
        suspect, must_report = _suspect_at_result(maker, finding)
    if must_report:
        return state.blame(suspect, value, other, distance)
    return state.hold(value, other, suspect, Flow(maker.error, flip=maker.flip))


def _outgrows_padding(maker: ModuleCall, distance: Distance) -> bool:
    """Whether only padded rows were in doubt so far, and this difference is one that they cannot cause."""
    suspects = [each for each in (maker.suspect, maker.inherited) if each is not None]
    is_mild = all(
        s.doubt is Doubt.PADDING and not (s.distance.special or rounding.is_gross(s.distance)) for s in suspects
    )
    return bool(suspects) and is_mild and rounding.is_gross(distance)


def _suspect_at_input(state: State, maker: ModuleCall, call: ModuleCall, finding: Finding) -> tuple[Finding, bool]:
    """The finding behind a child's input, and whether to report it. A module may hand its children other shapes."""
    is_shape = finding.distance.special is Special.SHAPE
    if is_shape:
        _note_rerouting(state, maker, finding)
    if maker.rerouted and finding.evidence is Evidence.ERROR:
        finding.doubt = Doubt.REROUTED
    earlier = (maker.suspect or maker.inherited) if maker.pair is not None else None
    may_be_harmless = is_shape or not call.paired.certain or earlier or finding.doubt not in (None, Doubt.WIDE)
    if may_be_harmless or not has_effect(state, maker.pair or call.paired, finding.distance):
        return earlier or finding, False
    return finding, True


def _suspect_at_result(maker: ModuleCall, finding: Finding) -> tuple[Finding, bool]:
    """The finding behind a result, and whether to report it. Nothing is held beyond a model's own results."""
    inner, special = maker.suspect, finding.distance.special
    if not maker.is_root:
        if maker.inherited or finding.doubt in _UNMEANT:
            return maker.inherited or inner or finding, False
        if inner is not None and inner.doubt in _UNMEANT:
            return inner, False
    if inner is None or inner.doubt is Doubt.REROUTED or special is Special.NONFINITE:
        return finding, True
    # Other shapes inside are allowed, so they are the origin only of another shape.
    is_origin = (
        special is Special.SHAPE or inner.distance.special is not Special.SHAPE or inner.record is finding.record
    )
    return inner if is_origin else finding, True


def _accept_padded(state: State, maker: ModuleCall, finding: Finding) -> Flow | None:
    """Accepts a value that differs in its padded rows alone. If that cannot be told, the finding gets a doubt."""
    (value, other), root, padding = finding.values, finding.record.line.root, state.measured.padding
    if finding.evidence is not Evidence.ERROR or finding.distance.special is not None:
        return None
    forward = maker.forward or maker
    if not (root in state.padded or (forward.has_mask and (forward.attends or padding.has_rows_without_keys(root)))):
        return None
    distance = padding.real_rows(root, value.content, other.content)
    if distance is not None:
        outcome = state.weigh(finding.record, value, other, distance, expected_at_edge(state, maker, value, other))
        if outcome.kind is Kind.WITHIN:
            state.padded.add(root)
            return state.accept(value, other, outcome._replace(why="padded rows are left out"), maker.flip)
    elif (root in state.padded or padding.has_rows_without_keys(root)) and not rounding.is_gross(finding.distance):
        state.padded.add(root)
        finding.doubt = Doubt.PADDING
        state.judgement.unsettled[finding.record] = None
    return None


def _accept_choice(state: State, maker: ModuleCall, finding: Finding, traced: Flow) -> Flow | None:
    """Accepts integers that are a flip, or follow from one. Other tokens given to a model are reported."""
    value, other = finding.values
    if maker.pair is None and not maker.is_backward:
        if _is_forced_token(state, finding):
            why = DRAWN if value.content in state.drawn else "the leader broke a tie otherwise"
            finding.evidence, state.drift.has_own_tokens = Evidence.FLIP, True
            return state.accept(value, other, Outcome(Kind.WITHIN, why, 1.0, math.inf), finding)
        flip = traced.flip if traced.error else None
        return state.blame(flip or finding, value, other, finding.distance)
    if maker.rerouted and maker.flip is not None:
        return state.accept(value, other, Outcome(Kind.WITHIN, AFTER_FLIP, maker.error, 1.0), maker.flip)
    if finding.evidence is not Evidence.ERROR or not maker.values or maker.inherited:
        return None
    return state.accept_flip(finding, maker.choice_error())


def _is_forced_token(state: State, finding: Finding) -> bool:
    """Whether a follower that generates would have gone on with another token, by a tie or by sampling."""
    following, scores, drift = state.measured.following, state.drift.scores, state.drift
    if following is None or scores is None or drift.gradients:  # that is training, and its data
        return False
    contents, pair = [each.content for each in finding.values], state.measured.pairing.pairs[finding.record]
    own, leaders = contents[following.follower], contents[1 - following.follower]
    if not flips.continues(leaders, drift.tokens.get(finding.values[0].path)):
        return False
    if (pair.target, pair.reference)[following.follower].root in following.marks.drew:
        state.drawn.add(contents[0])
        return True
    return flips.last_tokens_tie(
        own, leaders, scores[1 - following.follower], state.measured.precision.unit, drift.has_own_tokens
    )


def _note_rerouting(state: State, maker: ModuleCall, finding: Finding) -> None:
    """A child that is given a few rows more or fewer shows a flip that no edge holds, as an expert does."""
    mine, theirs = (each.shape for each in finding.values)
    if not (mine and theirs and mine[1:] == theirs[1:] and maker.values and maker.pair) or maker.is_backward:
        return
    tokens, moved = maker.values[0].size // max(1, maker.values[0].line.shape[-1]), abs(mine[0] - theirs[0])
    if tokens and maker.error and moved <= flips.flips_explained(maker.choice_error(), tokens, 2):
        maker.flip = maker.flip or replace(finding, evidence=Evidence.FLIP, doubt=None)
        maker.rerouted = state.judgement.is_rerouted = True
        # As many hops as give an error of the root of the share that has moved.
        maker.hops = max(maker.hops, thresholds.HOPS_PER_UNIT * 2 * moved / tokens / maker.unit**2)
