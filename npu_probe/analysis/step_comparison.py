"""Compares one step of one rank."""

from dataclasses import dataclass, field

from npu_probe.analysis.across_ranks import Arising, arisings, unarrived
from npu_probe.analysis.align.compiled import excuse_unseen
from npu_probe.analysis.align.levels import shared_kinds
from npu_probe.analysis.align.other_tools import ACROSS_TOOLS_NOTE, at_module_level, is_across_tools
from npu_probe.analysis.align.stages import clobbered_inputs, drop_boundaries
from npu_probe.analysis.blame import Blame
from npu_probe.analysis.causes import Explainer
from npu_probe.analysis.coverage import count_coverage
from npu_probe.analysis.distance import Differences
from npu_probe.analysis.drift import Drift
from npu_probe.analysis.flow import Finding
from npu_probe.analysis.judge import Judge, Judgement
from npu_probe.analysis.last_views import unchecked_views
from npu_probe.analysis.noise import measure_noise
from npu_probe.analysis.padding import blind_row_noise
from npu_probe.analysis.pairing import pair_records
from npu_probe.analysis.precision import prevailing_dtype
from npu_probe.analysis.result import Coverage, Culprit
from npu_probe.analysis.watches import WATCH_NOTE, set_watches_aside, stray_writes
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.format import FORMAT_NAME, Header
from npu_probe.storage.records import Record


@dataclass
class StepResult:
    culprits: list[Culprit]
    coverage: Coverage
    identical: bool
    largest_error: float
    gaps: list[str]
    rank: int
    arisings: list[Arising]  # one for each culprit
    notes: list[str] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)  # the target's records whose tensors would tell more
    judgements: dict[str, Judgement] = field(default_factory=dict)  # by the name of the target's record
    pairs: dict[str, str] = field(default_factory=dict)  # the names of the target's records, and their partners'


def compare_step(
    target: list[Record],
    reference: list[Record],
    headers: tuple[Header, Header],
    drift: Drift,
    *,
    exact: bool = False,
    noise: list[Record] | None = None,
    detailed: bool = False,
) -> StepResult:
    """With `exact`, the first differing bit is the culprit. `noise` is this step of a second healthy run.

    Only with `detailed` does the result hold `judgements` and `pairs`.
    """
    (target, watches), (reference, their_watches) = set_watches_aside(target), set_watches_aside(reference)
    strays = stray_writes(watches, their_watches) + clobbered_inputs(target, reference)
    notes = [*drop_boundaries([*target, *reference]), *[WATCH_NOTE] * bool(watches or their_watches)]
    dtypes = prevailing_dtype(target, headers[0]), prevailing_dtype(reference, headers[1])
    if is_across_tools(headers):
        target, reference = at_module_level(target, reference, headers)
        notes.append(ACROSS_TOOLS_NOTE)
    elif headers[0].config.get("level") != headers[1].config.get("level"):
        target, reference = shared_kinds(target, headers[1]), shared_kinds(reference, headers[0])
    pairing, differences = pair_records(target, reference), Differences()
    dtype = max(dtypes, key=UNITS.__getitem__)
    judge = Judge(dtype, exact, measure_noise(noise, reference) if noise else {}, detailed)
    blame = Blame(pairing, differences, dtype, drift, judge, blind_row_noise(target, reference))
    blame.run(target)
    explainer = Explainer(pairing, differences, blame, dtypes)
    partners = pairing.sure | pairing.likely
    coverage = count_coverage(target, partners, blame.judged)
    coverage.add(count_coverage(reference, set(partners.values()), {pairing.sure[each] for each in blame.judged}))
    coverage.add(Coverage(total=(count := len(watches) + len(their_watches)), covered=count))
    excuse_unseen(coverage, target, reference, blame.judged)
    gaps = list(differences.problems)
    gaps += [
        f"{doubt.record.name} (step {doubt.record.step}) differs, but it may have read memory that was never written."
        for doubt in judge.doubts
        if doubt.record.parent is None or doubt.record.kind != "op"
    ][:1]
    reverse = {theirs: mine for mine, theirs in partners.items()}
    gaps += [*unchecked_views(target, partners), *unchecked_views(reference, reverse)][:1]
    gaps += [*unarrived(target), *unarrived(reference)][:1]
    forward = [record for record in target if record.phase == "forward"]
    final = [record for record in forward if record.kind == "module" and record.parent is None] or forward
    errors = [blame.error_of(v.content) for r in final for v in r.outputs if blame.is_judged(v.content)]
    culprits = _one_random({finding: explainer.explain(finding) for finding in judge.findings})
    arisen = arisings(target, list(culprits), headers[0])
    rank = headers[0].rank or 0
    found, arisen = [*strays, *culprits.values()], [Arising((0, 0, 0), False, False)] * len(strays) + arisen
    result = StepResult(found, coverage, blame.all_identical, max(errors, default=0.0), gaps, rank, arisen, notes)
    if all(header.format == FORMAT_NAME for header in headers):  # the advice is to capture both again
        result.unsettled = [record.name for record in judge.unsettled]
    if detailed:
        result.judgements = {record.name: judgement for record, judgement in judge.judgements.items()}
        result.pairs = {mine.name: theirs.name for mine, theirs in partners.items()}
    return result


def _one_random(culprits: dict[Finding, Culprit]) -> dict[Finding, Culprit]:
    """Once the generators are apart, every later draw differs."""
    later = set([finding for finding, culprit in culprits.items() if culprit.cause == "random"][1:])
    return {finding: culprit for finding, culprit in culprits.items() if finding not in later}
