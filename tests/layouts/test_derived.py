import numpy as np
import pytest
import torch

import npu_probe
from npu_probe.layouts.derived import Derived, as_dtype, bits, numbers
from npu_probe.summary import arrays


def saved(folder, **tensors):
    with npu_probe.capture(None, folder, task="tensor"):
        for name, tensor in tensors.items():
            npu_probe.save(name, tensor)
    return [record.outputs[0].content for record in npu_probe.load(folder).records() if record.kind == "value"]


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_a_derived_value_has_the_summary_that_recording_it_would_give(tmp_path, monkeypatch, dtype, native):
    x = (3 * torch.randn(6, 40, generator=torch.Generator().manual_seed(0))).to(dtype)
    whole, part = saved(tmp_path, whole=x, part=x[[4, 1]].T.contiguous())
    monkeypatch.setattr(arrays, "AVAILABLE", arrays.AVAILABLE and native)
    derived = Derived(whole, (40, 2), lambda: bits(whole)[[4, 1]].T)
    assert derived.summary == part.summary
    assert derived.raw().tobytes() == part.raw().tobytes()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_numbers_round_as_in_torch(tmp_path, dtype):
    x = torch.cat([torch.randn(999, generator=torch.Generator().manual_seed(0)), torch.tensor([3.4e38, -torch.inf])])
    wide, narrow = saved(tmp_path, wide=x, narrow=x.to(getattr(torch, dtype)))
    assert as_dtype(numbers(wide), dtype).tobytes() == narrow.raw().tobytes()
    assert np.array_equal(numbers(narrow), x.to(getattr(torch, dtype)).float().numpy())
