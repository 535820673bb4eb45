"""Scripts under NPU_PROBE whose model runs only inside a compiled function, or in inference mode."""

import pytest

import npu_probe
from tests.support import IS_OLDER_TORCH, find, needs_graph_taps, run_script

pytestmark = pytest.mark.slow

TRAIN = """
    import os, sys, torch, npu_probe
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    assert not os.path.exists("dump"), "a function that calls no module starts nothing"

    @torch.compile(**eval(sys.argv[1]), fullgraph=True)
    def loss(x):
        return model(x).square().sum()

    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(3):
            loss(torch.ones(2, 4)).backward()
            optimizer.step()
            npu_probe.flush()
            print(npu_probe.load("dump").complete)
"""


@needs_graph_taps
def test_the_backend_starts_the_recording_and_a_flush_leaves_it_whole(tmp_path):
    done = run_script(tmp_path, TRAIN, "dict(backend='npu_probe', options={'inner': 'aot_eager'})", NPU_PROBE="dump")
    assert done.stdout.split() == ["True"] * 3 and "ProbeWarning" not in done.stderr
    run = npu_probe.load(tmp_path / "dump")
    assert run.complete
    assert [(r.step, r.module) for r in find(run, "aten.addmm")] == [(0, "0"), (1, "0"), (2, "0")]
    assert [r.step for r in find(run, "aten.ones_like")] == [0, 1, 2]  # outside the graphs
    assert {r.phase for r in run.records(step=0)} == {"forward", "backward", "optimizer"}


@pytest.mark.skipif(IS_OLDER_TORCH, reason="it compiles the function once more")
def test_another_backend_has_the_right_steps_and_is_no_pass(tmp_path):
    done = run_script(tmp_path, TRAIN, "dict(backend='aot_eager')", NPU_PROBE="dump")
    assert done.stderr.count("The compiled function 'loss' runs a model") == 1
    run = npu_probe.load(tmp_path / "dump")
    assert [r.step for r in find(run, "SGD")] == [0, 1, 2]
    assert npu_probe.compare(run, run).verdict == "inconclusive"


def test_steps_may_begin_inside_blocks_that_restore_the_dispatch_keys(tmp_path):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        compiled = torch.compile(lambda x: model(x), backend="npu_probe", options={"inner": "eager"})
        for called in (torch.inference_mode()(model), torch.no_grad()(compiled)):
            for _ in range(4):
                called(torch.ones(1, 2)).cos()
    """
    (tmp_path / "probe.yaml").write_text("dump_path: dump\nsteps: [0, 1, 3, 6]")
    run_script(tmp_path, source, NPU_PROBE="probe.yaml")
    assert sorted({r.step for r in find(npu_probe.load(tmp_path / "dump"), "aten.cos")}) == [0, 1, 3, 6]
