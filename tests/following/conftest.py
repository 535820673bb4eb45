import pytest

import npu_probe


@pytest.fixture
def follow(tmp_path):
    """follow(run, level) records `run(True, capture)` with tensors, has `run(False, capture)` follow it, and compares.

    Both orders of the sides must give the same verdict and the same modules.
    """

    def follow(run, level="L0", **options):
        target, reference = tmp_path / "target", tmp_path / "reference"
        run(True, lambda model: npu_probe.capture(model, target, level=level, task="tensor", overwrite=True))
        run(False, lambda model: npu_probe.capture(model, reference, follow=target, overwrite=True))
        result, swapped = (
            npu_probe.compare(target, reference, **options),
            npu_probe.compare(reference, target, **options),
        )
        assert result.followed and swapped.verdict == result.verdict, f"{result}\n{swapped}"
        assert {each.module for each in swapped.culprits} == {each.module for each in result.culprits}
        return result

    return follow
