import pytest
import torch

import npu_probe
from tests.cases.planted import CASES


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("level", "task"), [("mix", "statistics"), ("mix", "tensor"), ("L0", "statistics"), ("L1", "statistics")]
)
def test_planted_case(name, level, task, record, references):
    case = CASES[name]
    if (level, task) not in references:
        references[level, task] = record(*case.prepare("reference"), level=level, task=task)
    result = npu_probe.compare(record(*case.prepare("target"), level=level, task=task), references[level, task])
    if (name, level) == ("sdpa_bf16", "L1") and torch.__version__ < "2.9":
        # Its attention casts weights that nothing reads, and L1 has no module result to cover that.
        assert (result.verdict, result.culprits) == ("inconclusive", [])
    elif case.culprit is None:
        assert result.verdict in ("identical", "rounding"), (result.culprits, result.gaps)
    else:
        assert result.verdict == "diverged"
        first = result.culprits[0]
        assert f"{first.module}.".startswith(f"{case.culprit}."), first
        assert first.phase == case.phase
