import pytest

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
    if case.culprit is None:
        assert result.verdict in ("identical", "rounding"), (result.culprits, result.gaps)
    else:
        assert result.verdict == "diverged"
        first = result.culprits[0]
        assert f"{first.module}.".startswith(f"{case.culprit}."), first
        assert first.phase == case.phase
