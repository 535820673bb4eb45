"""Normal variation, as a second healthy run shows it."""

from collections.abc import Sequence

from npu_probe.analysis.distance import Difference, Differences
from npu_probe.analysis.pairing import pair_records, pair_values
from npu_probe.storage.records import Content, Record

Noise = dict[Content, Difference]  # by the reference's value


def measure_noise(healthy: Sequence[Record], reference: Sequence[Record]) -> Noise:
    noise: Noise = {}
    differences = Differences()
    for mine, theirs in pair_records(healthy, reference).sure.items():
        for value, other in (*pair_values(mine.inputs, theirs.inputs), *pair_values(mine.outputs, theirs.outputs)):
            if other and (difference := differences.between(value.content, other.content)) and difference.error:
                noise.setdefault(other.content, difference)
    return noise
