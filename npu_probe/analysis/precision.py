"""How much a run is entitled to round."""

from collections import Counter
from collections.abc import Sequence

from npu_probe.analysis.op_kinds import is_transparent
from npu_probe.numerics.dtypes import UNITS
from npu_probe.storage.format import Header
from npu_probe.storage.records import Record


def prevailing_dtype(records: Sequence[Record], header: Header) -> str:
    """The coarsest of: the dtype of most parameters, the dtype of most results, and any autocast's dtype."""
    parameters: Counter[str] = Counter()
    results: Counter[str] = Counter()
    candidates: set[str] = set()
    for record in records:
        candidates.update(flag.partition(":")[2] for flag in record.flags if flag.startswith("autocast:"))
        if record.phase == "optimizer" or is_transparent(record):
            continue
        parameters.update(value.dtype for value in record.inputs if value.role == "parameter")
        results.update(value.dtype for value in record.outputs)
    candidates.update(dtype for counts in (parameters, results) if (dtype := _median(counts)))
    if "float32" in candidates and _uses_tf32(records, header):
        candidates.add("tf32")
    return max(candidates & UNITS.keys(), key=UNITS.__getitem__, default="float32")


def _median(counts: Counter[str]) -> str | None:
    """The coarsest dtype that more than half of the values are at least as coarse as."""
    floats = sorted(counts.keys() & UNITS.keys(), key=UNITS.__getitem__, reverse=True)
    rest = sum(counts[dtype] for dtype in floats) / 2
    for dtype in floats:
        rest -= counts[dtype]
        if rest < 0:
            return dtype
    return None


def _uses_tf32(records: Sequence[Record], header: Header) -> bool:
    flags = header.flags
    if flags.get("float32_matmul_precision", "highest") != "highest" or flags.get("npu_matmul_hf32"):
        return True
    convolutions = (record for record in records if "conv" in record.op.lower() and record.outputs)
    switches = {"cuda": flags.get("cudnn_tf32"), "npu": flags.get("npu_conv_hf32", True)}
    return any(switches.get(record.outputs[0].device.partition(":")[0]) for record in convolutions)
