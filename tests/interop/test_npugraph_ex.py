"""Dumps that the real npugraph_ex backend writes on the CPU."""

import shutil

import pytest
import torch

import npu_probe
from tests.ascend import placeholder_cann
from tests.support import only, run_script

SCRIPT = """
import types, torch, torch_npu
from npu_probe.ascend import npugraph_ex_dump_options

torch.npu.current_stream = lambda *device: types.SimpleNamespace(stream_id=0)
for kind in ("aclgraph", "fx"):
    for name, factor in (("good", 0.5), ("bad", 0.55)):
        torch._dynamo.reset()
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 8)
        options = npugraph_ex_dump_options(f"{kind}_{name}", kind, "original" if kind == "aclgraph" else "optimized")
        compiled = torch.compile(lambda x: (layer(x) * factor).tanh(), backend="npugraph_ex", options=options)
        with torch.no_grad():
            for step in range(2):
                torch.save(compiled(torch.randn(4, 8)), f"{name}.pt")
"""


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("gcc") and shutil.which("nm")), reason="needs gcc and nm")
def test_both_kinds_of_dump_read_back_and_show_a_bug(tmp_path):
    (tmp_path / "cann").mkdir()
    run_script(tmp_path, SCRIPT, **placeholder_cann.build(tmp_path / "cann"))
    for kind in ("aclgraph", "fx"):
        good = npu_probe.load(tmp_path / f"{kind}_good")
        assert torch.equal(only(good, "tanh", step=1).outputs[0].tensor(), torch.load(tmp_path / "good.pt"))
        assert any("mul" in each.op for each in npu_probe.compare(tmp_path / f"{kind}_bad", good).culprits)
