"""Unedited scripts under NPU_PROBE. These rely on the installed .pth file."""

import signal

import pytest

import npu_probe
from tests.support import find, run_script

pytestmark = pytest.mark.slow

TRAIN = """
    import torch
    from torch import nn

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return nn.Tanh()(torch.full((4,), float(index)))

    nn.Identity()(0) if __name__ != "__main__" else None  # in a spawned worker, before it knows that it is one

    if __name__ == "__main__":
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for method in ("fork", "spawn"):
            loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method)
            for index, batch in enumerate(loader):
                model(batch).sum().backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        print([p.tolist() for p in model.parameters()], torch.rand(1).item())
        raise RuntimeError("the script's own")
"""


def folders(dump):
    return sorted(path.name for path in dump.iterdir())


def test_training_that_ends_in_an_exception(tmp_path):
    plain = run_script(tmp_path, TRAIN.replace('"spawn"', '"fork"'), check=False)
    probed = run_script(tmp_path, TRAIN, check=False, NPU_PROBE="dump")
    assert plain.stdout and (probed.stdout, probed.returncode) == (plain.stdout, 1)
    assert "npu_probe" not in probed.stderr
    assert folders(tmp_path / "dump") == ["rank0"]
    run = npu_probe.load(tmp_path / "dump")
    assert run.complete
    assert [r.step for r in find(run, "Sequential", phase="forward")] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert {r.phase for r in run.records(step=0)} == {"forward", "backward", "optimizer"}
    assert not find(run, "Tanh")


def test_generate_has_a_step_for_each_token(tmp_path):
    source = """
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
        model = LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=None)).eval()
        print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=True).tolist(), torch.rand(1))
    """
    assert run_script(tmp_path, source, NPU_PROBE="dump").stdout == run_script(tmp_path, source).stdout
    run = npu_probe.load(tmp_path / "dump")
    assert run.complete
    assert [r.step for r in find(run, "LlamaForCausalLM", module="")] == [0, 1, 2, 3]


def test_workers_get_their_own_folders_however_they_end(tmp_path):
    source = """
        import multiprocessing, os, subprocess, sys, threading, time
        import torch

        def serve(ready=None):
            os.chdir("/")
            thread = threading.Thread(target=lambda: torch.nn.ReLU()(torch.ones(2)).sin())
            thread.start()
            thread.join()
            if ready:
                ready.set()
                time.sleep(600)

        if __name__ == "__main__":
            if sys.argv[1:]:
                sys.exit(serve())
            fork, spawn = map(multiprocessing.get_context, ("fork", "spawn"))
            ready = fork.Event()
            workers = [fork.Process(target=serve, args=[ready]), fork.Process(target=serve)]
            workers += [spawn.Process(target=serve), fork.Process(target=time.sleep, args=[600])]
            for worker in workers:
                worker.start()
            workers[3].terminate()
            code = subprocess.run([sys.executable, __file__, "worker"]).returncode
            ready.wait()
            workers[0].terminate()
            assert code == 0, code
            print([worker.join() or worker.exitcode for worker in workers])
    """
    done = run_script(tmp_path, source, NPU_PROBE="dump")
    assert (done.stdout.strip(), done.stderr) == ("[-15, 0, 0, -15]", "")
    assert folders(tmp_path / "dump") == ["proc0", "proc1", "proc2", "proc3"]
    run = npu_probe.load(tmp_path / "dump")
    assert run.complete
    assert len(find(run, "ReLU")) == len(find(run, "aten.sin")) == 4


def test_capture_takes_over_the_file_switches_and_sigterm_ends_a_call(tmp_path):
    (tmp_path / "probe.yaml").write_text("dump_path: ambient\nenabled: false")
    source = """
        import os, pathlib, signal
        import npu_probe.recording.shims.internals  # half imported when torch arrives
        import npu_probe, torch

        model, x = torch.nn.Sequential(torch.nn.ReLU()), torch.ones(2)
        with npu_probe.capture(model, "before"):
            model(x)
        model(x)
        pathlib.Path("probe.yaml").write_text("dump_path: ambient")
        model(x)
        with npu_probe.capture(model, "during"):
            model(x)
        model(x)
        if os.fork() == 0:
            pathlib.Path("probe.yaml").write_text("[")
            model(x)
            os._exit(0)
        os.wait()
        model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
        model(x)
    """
    done = run_script(tmp_path, source, check=False, NPU_PROBE="probe.yaml")
    assert done.returncode == -signal.SIGTERM, done.stderr
    assert folders(tmp_path / "ambient") == ["proc0", "rank0"]
    run = npu_probe.load(tmp_path / "ambient/rank0")
    assert [r.step for r in find(run, "aten.relu")] == [1, 3, 4]
    assert not run.complete and "SIGTERM" in run.warnings[0]
    for name in ("before", "during"):
        assert len(find(npu_probe.load(tmp_path / name), "aten.relu")) == 1


def test_a_bad_configuration_stops_the_script_at_the_import_of_torch(tmp_path):
    (tmp_path / "probe.json").write_text('{"dump_path": "dump", "levle": "L0"}')
    source = """
        import sys
        print("torch" in sys.modules)
        try:
            import torch
        except Exception:
            pass
        print("went on")
    """
    done = run_script(tmp_path, source, check=False, NPU_PROBE="probe.json")
    assert (done.returncode, done.stdout) == (2, "False\n")
    assert "'levle'" in done.stderr and "Did you mean 'level'" in done.stderr and "Traceback" not in done.stderr


def test_importing_the_package_attaches_once(tmp_path):
    source = """
        import importlib, os, torch
        os.environ["NPU_PROBE"] = "dump"
        import npu_probe
        importlib.reload(npu_probe)
        model = torch.compile(torch.nn.Sequential(torch.nn.ReLU()), backend="eager", fullgraph=True)
        model(torch.ones(2))
    """
    run_script(tmp_path, source)
    assert len(find(npu_probe.load(tmp_path / "dump"), "Sequential")) == 1


def test_sigterm_finishes_the_dump_of_a_run_that_waits_for_the_writer(tmp_path):
    source = """
        import signal, time, torch
        from npu_probe.storage.format import CallLine
        from npu_probe.storage.writer import Writer

        def put_slowly(writer, item, put=Writer.put):
            if isinstance(item, CallLine) and item.kind == "module":
                signal.raise_signal(signal.SIGTERM)
                while signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
                    time.sleep(0.01)
            put(writer, item)

        Writer.put = put_slowly
        torch.nn.ReLU()(torch.ones(2))
        time.sleep(600)
    """
    assert run_script(tmp_path, source, check=False, NPU_PROBE="dump", NPU_PROBE_NATIVE=0).returncode == -signal.SIGTERM
    run = npu_probe.load(tmp_path / "dump")
    assert find(run, "ReLU") and not any("killed" in warning for warning in run.warnings)
