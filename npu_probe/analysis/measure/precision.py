"""How much two runs are entitled to round, as the dtypes of their records show it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_probe.analysis.align.view import View
from npu_probe.analysis.thresholds import INT8_UNIT, QUANTISED_SHARE, UNDERFLOW_SPACINGS
from npu_probe.numerics.dtypes import UNITS, reduced_precision
from npu_probe.numerics.operators import only_moves
from npu_probe.storage.format import Header
from npu_probe.storage.records import Record

_FLOAT16_SPACING = 2.0**-24


@dataclass(frozen=True)
class Precision:
    """The roundings that a pair of runs may make anywhere. A narrower dtype in one place is not among them."""

    units: tuple[float, float]  # one rounding of the target's prevailing dtype, and of the reference's
    same_weights: bool = False  # most parameters have one dtype in both runs
    spacing: float = 0.0  # between the smallest numbers, if a run is in float16
    gradient_spacing: float = 0.0  # the same, with that run's loss scale divided out
    quantised: Mapping[str, float] = field(default_factory=dict)  # the unit of each module that quantises

    @property
    def unit(self) -> float:
        return max(self.units)

    def underflow(self, size: int, is_gradient: bool = False) -> float:
        """The absolute error that float16's smallest numbers may leave in this many elements."""
        spacing = self.gradient_spacing if is_gradient else self.spacing
        return spacing and UNDERFLOW_SPACINGS * spacing * float(size**0.5)

    def unit_in(self, module: str, error: float, is_alike: bool) -> float:
        """One rounding inside a module whose inputs are `error` off.

        Where both runs quantise alike, only the elements that this error carries over a step come to differ.
        """
        coarse = self.quantised.get(module)
        if coarse is None:
            return self.unit
        return max(self.unit, min(coarse, float((coarse * (error + self.unit)) ** 0.5)) if is_alike else coarse)


class _Dtypes(NamedTuple):
    """The dtypes of one run."""

    prevailing: str  # the coarsest of: that of most parameters, that of most results, and any autocast's
    weights: str | None
    quantised: dict[str, float]
    weighted: int  # how many modules have parameters


def precision_of(target: View, reference: View, loss_scales: tuple[float, float] = (1.0, 1.0)) -> Precision:
    mine, theirs = _dtypes(target.records, target.header), _dtypes(reference.records, reference.header)
    halves = [scale for side, scale in zip((mine, theirs), loss_scales, strict=True) if side.prevailing == "float16"]
    spacings = (_FLOAT16_SPACING, _FLOAT16_SPACING / min(halves)) if halves else (0.0, 0.0)
    in_both = mine.quantised.keys() & theirs.quantised.keys()
    quantised = {path: max(mine.quantised[path], theirs.quantised[path]) for path in in_both}
    for side in (mine, theirs):
        if len(side.quantised) > max(1.0, QUANTISED_SHARE * side.weighted):
            quantised = side.quantised | quantised
    units = UNITS[mine.prevailing], UNITS[theirs.prevailing]
    return Precision(units, mine.weights == theirs.weights, *spacings, quantised)


def _dtypes(records: Sequence[Record], header: Header) -> _Dtypes:
    parameters: list[str] = []
    results: list[str] = []
    flags: set[str] = set()
    weighted: set[str] = set()
    quantised: dict[str, float] = {}
    for record in records:
        line = record.line
        flags.update(line.flags)
        if line.phase == "optimizer":
            continue
        made = [value.content.line.dtype for value in record.outputs]
        if not (line.kind == "op" and only_moves(line.op)):
            results += made
            if given := [value.content.line.dtype for value in record.inputs if value.role == "parameter"]:
                parameters += given
                weighted.add(record.module)
        if line.kind == "module" and line.phase == "forward":
            made = [v.content.line.dtype for v in record.inputs if v.role != "activation" and len(v.shape) > 1]
        for dtype in made:
            if dtype in _QUANTISED_UNITS:
                quantised[record.module] = _QUANTISED_UNITS[dtype]
    weights = _median(Counter(parameters))
    candidates = {flag.partition(":")[2] for flag in flags if flag.startswith("autocast:")}
    candidates |= {dtype for dtype in (weights, _median(Counter(results))) if dtype}
    if "float32" in candidates:
        candidates |= _reduced_precisions(records, header)
    prevailing = max(sorted(candidates & UNITS.keys()), key=UNITS.__getitem__, default="float32")
    return _Dtypes(prevailing, weights, quantised, len(weighted))


_QUANTISED_UNITS = {"int8": INT8_UNIT} | {name: unit / 2 for name, unit in UNITS.items() if "float8_e" in name}


def _median(counts: Counter[str]) -> str | None:
    """The coarsest dtype that more than half of the values are at least as coarse as. Float8 counts by module."""
    floats = sorted((d for d in counts if d in UNITS and "float8" not in d), key=UNITS.__getitem__, reverse=True)
    rest = sum(counts[dtype] for dtype in floats) / 2
    for dtype in floats:
        rest -= counts[dtype]
        if rest < 0:
            return dtype
    return None


def _reduced_precisions(records: Sequence[Record], header: Header) -> set[str]:
    """The dtypes to which the run's switches, such as TF32, let its float32 kernels round."""
    convolutions = {r.outputs[0].device for r in records if "conv" in r.line.op.lower() and r.outputs}
    found = {reduced_precision("convolution", device, header.flags) for device in convolutions}
    found.add(reduced_precision("matmul", "npu", header.flags))  # only a run on an NPU has its switch
    return {dtype for dtype in found if dtype}
