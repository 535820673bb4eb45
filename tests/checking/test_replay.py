"""`npu-probe replay`, on tensor dumps and on those of task="check"."""

import contextlib
import dataclasses
import json
import runpy
import shlex
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn
from transformers import AutoModelForCausalLM

import npu_probe
from npu_probe.analysis.result import Culprit
from npu_probe.checking import references
from npu_probe.cli import main
from tests.checking import kernels, sweep
from tests.support import environment, run_script

pytestmark = pytest.mark.filterwarnings("ignore::npu_probe.ProbeWarning")
tasks = pytest.mark.parametrize("task", ["tensor", "check"])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def causes(report, of="culprits"):
    return {(each["op"].split(".")[1], each["cause"]) for each in report[of]}


def edit(run, old, new):
    (segment,) = run.path.glob("*/records/*.jsonl")
    text = segment.read_text()
    assert old in text
    segment.write_text(text.replace(old, new))


@tasks
@dtypes
def test_ignored_strides_and_narrow_sums_are_named(task, dtype, record, replay):
    npu_probe.register_reference(kernels.double, lambda other_name: other_name * 2)
    npu_probe.register_reference("replay_test::row_sum")(lambda x, narrow: x.sum(-1))
    steps = [kernels.double, lambda x: kernels.double(x.t()), lambda x: kernels.row_sum(x, False) + kernels.row_sum(x)]
    model = nn.Sequential(*map(kernels.Calls, steps))
    report = replay(record(model, lambda: model(torch.randn(128, 64, dtype=dtype)), task=task))
    found = [(each["module"], each["cause"], each["calls"]) for each in report["culprits"]]
    assert found == [("1", "noncontiguous", 1), ("2", "precision", 1)]
    first = report["culprits"][0]
    assert "ignores strides" in first["detail"] and "test_replay.py" in first["source"]
    assert first.keys() >= {field.name for field in dataclasses.fields(Culprit)}


@tasks
@pytest.mark.parametrize(("how", "cause"), [("tail", "elements"), ("nan", "nonfinite"), ("scale", "scale"), ("", None)])
def test_faults_of_an_in_place_operator(task, how, cause, record, replay):
    npu_probe.register_reference(torch.ops.replay_test.spoil_.default, lambda x, how: x + 1)
    x = torch.randn(512, 512, dtype=torch.bfloat16)
    report = replay(record(None, lambda: kernels.spoil_(x, how), task=task))
    assert [each["cause"] for each in report["culprits"]] == [cause] * bool(cause)
    assert report["coverage"]["checked"] == report["coverage"]["total"] > 1  # the operators inside it too


def many_operators(dtype):
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 8), nn.Flatten(2)),
        *(nn.Linear(49, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True), nn.RMSNorm(16)),
    ).to(dtype)
    optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
    y = net(torch.randn(4, 3, 16, 16, dtype=dtype)).flatten(0, 1)
    masked = y.masked_fill(y < -1, torch.finfo(dtype).min).softmax(-1) + y.masked_fill(y > 2, -torch.inf).exp()
    F.cross_entropy(masked + F.logsigmoid(y), torch.arange(32) % 16).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
    y = y.detach()
    tied = y.round()
    (
        tied.topk(3, sorted=False),
        tied.sort(0),
        tied.argmax(),
        tied.max(1),
        tied.median(),
        y.cumsum(0),
        y.var(),
        y[y > 0.1],
    )
    (y - y.mean()).sum(), y.log().nan_to_num(), y / 0, (y * 1e30) ** 2, y * 1e-42, y[:, torch.tensor([1, 2])], y.long()
    torch.fft.rfft(y.float()) * 1j, torch.cat([y[:0], y]), torch.ones(3, device="cpu"), torch.empty(4).copy_(y[0, :4])


@tasks
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_healthy_operators_pass(task, dtype, record, replay):
    report = replay(record(None, lambda: many_operators(dtype), task=task))
    assert report["verdict"] == "rounding", report["culprits"]
    assert causes(report, "unchecked") == {("uniform_", "random"), ("randn", "random")}
    assert "Random draws" in report["notes"][0] and "aten.randn.default" in report["notes"][0]
    assert report["sensitive"][0]["sensitivity"] > 100


@pytest.mark.pretrained
@pytest.mark.slow
@dtypes
@pytest.mark.exhaustive
def test_a_pretrained_model_passes(dtype, big_folder, replay):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=dtype).eval()
    model.resize_token_embeddings(1024)  # the whole vocabulary takes most of the time
    ids = torch.tensor([[464, 582, 531, 326, 339, 561, 467, 284, 262, 13]])
    with npu_probe.capture(model, big_folder, task="tensor"):
        model(ids, labels=ids).loss.backward()
    report = replay(npu_probe.load(big_folder))
    assert (report["verdict"], report["unchecked"]) == ("rounding", [])
    assert report["coverage"]["checked"] > 300


@tasks
def test_what_was_not_checked_is_listed(task, record, replay):
    x = torch.randn(4, 4)
    run = record(None, lambda: (kernels.double(x), torch.rand(3)), task=task)
    report = replay(run)
    assert report["verdict"] == "inconclusive"
    assert causes(report, "unchecked") == {("double", "no_reference"), ("rand", "random")}
    npu_probe.register_reference(kernels.double, lambda x: 1 / 0)
    report = replay(record(None, lambda: kernels.double(x + 1), task=task))
    assert report["verdict"] == "inconclusive" and "ZeroDivisionError" in report["gaps"][0]


def next_command(gap):
    """The options of the command with which a gap ends."""
    return shlex.split(gap.rpartition(": npu-probe replay ")[2])[1:]


@tasks
def test_a_call_with_no_reference_is_a_gap_until_it_is_accepted(task, record, replay):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(kernels.Calls(kernels.double)))
    run = record(model, lambda: model(torch.ones(2, 4)), task=task)
    report = replay(run, "--steps", "0-3")
    (gap,) = report["gaps"]
    assert report["verdict"] == "inconclusive" and "in 1.0 at " in gap and "kernels.py:" in gap
    assert next_command(gap) == ["--steps", "0-3", "--accept", "replay_test.double.default"]
    for glob in ("replay_test.double.default", "replay_test::*", "double", "1", "*.0", "no_reference"):
        report = replay(run, "--accept", glob)
        assert report["verdict"] == "rounding" and report["unchecked"][0]["accepted"]
        assert report["notes"] == ["Accepted without a check: replay_test.double.default (1): it has no reference."]
    report = replay(run, "--accept", "0", "--accept", "typo")
    assert report["verdict"] == "inconclusive"
    assert report["notes"] == [f"--accept {glob} matches no unchecked call." for glob in ("0", "typo")]


def test_accepting_excuses_no_failure_and_no_empty_check(record, replay):
    x, options = torch.randn(4, 4), {"task": "tensor", "include": "double"}
    assert replay(record(None, lambda: kernels.double(x), **options), "--accept", "*")["verdict"] == "inconclusive"
    npu_probe.register_reference(kernels.double, lambda x: x * 3)
    assert replay(record(None, lambda: kernels.double(x), **options), "--accept", "*")["verdict"] == "diverged"


def test_a_part_passes_only_once_the_rest_is_accepted(record, replay):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    run = record(model, lambda: model(torch.ones(2, 4)), tensors=["2"])
    (gap,) = replay(run)["gaps"]
    assert next_command(gap) == ["--accept", "not_saved"]
    assert replay(run, *next_command(gap))["verdict"] == "rounding"
    report = replay(record(model, lambda: model(torch.ones(2, 4)), task="check", include=["2"]))
    assert report["verdict"] == "rounding" and "include=['2']" in report["notes"][0]


@tasks
def test_a_random_operator_that_computes_is_a_gap(task, record, replay):
    x = torch.ones(64)
    report = replay(record(None, lambda: torch.native_dropout(x + 1, 0.5, True), task=task))
    assert report["verdict"] == "inconclusive" and causes(report, "unchecked") == {("native_dropout", "random")}
    with torch.inference_mode():
        assert replay(record(None, lambda: F.dropout(x + 1, training=False), task=task))["verdict"] == "rounding"


@contextlib.contextmanager
def spoilt(op, fault):
    """The CPU kernel goes wrong in bfloat16. The reference, in float64, does not."""
    formula = FORMULAS[op]

    def kernel(x):
        if isinstance(x, list):
            results = [formula(each) for each in x]
            return fault(results) if x[0].dtype == torch.bfloat16 else results
        result = formula(x.double()).to(x.dtype)
        return fault(result) if x.dtype == torch.bfloat16 else result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, "CPU")
        yield


FORMULAS = {
    torch.ops.aten.silu.default: lambda x: x * x.sigmoid(),
    torch.ops.aten.log.default: lambda x: x.log2() / torch.tensor(torch.e, dtype=x.dtype).log2(),
    torch.ops.aten._foreach_exp.default: torch.exp,
}
WRONG_KERNELS = {
    "elements": (torch.ops.aten.silu.default, lambda y: sweep.shifted(y, -1)),
    "nonfinite": (torch.ops.aten.log.default, lambda y: y.nan_to_num(neginf=torch.nan)),
    "shape": (torch.ops.aten.silu.default, lambda y: y[1:]),
    "dtype": (torch.ops.aten.silu.default, lambda y: y.float()),
    "count": (torch.ops.aten._foreach_exp.default, lambda ys: ys[:1]),
}


# torch's CPU kernel tells the right dtype, so a process in which that one is spoilt cannot.
@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(
    ("task", "cause"),
    [("tensor", cause) for cause in WRONG_KERNELS] + [("check", cause) for cause in WRONG_KERNELS if cause != "dtype"],
)
def test_a_wrong_kernel_is_named_and_its_repro_sees_the_fix(task, cause, record, replay, tmp_path, monkeypatch):
    op, fault = WRONG_KERNELS[cause]
    x = torch.rand(512, 512, dtype=torch.bfloat16).tril()
    with spoilt(op, fault):
        run = record(None, lambda: op([x, x] if cause == "count" else x), task=task)
    report = replay(run, "--repro", tmp_path / "repro")
    assert [(each["op"], each["cause"]) for each in report["culprits"]] == [(str(op), cause)]
    monkeypatch.setattr(sys, "argv", report["repro"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    script = runpy.run_path(report["repro"][0])["main"]
    with spoilt(op, fault):
        assert script() == 1
    assert script() == 0


@tasks
def test_an_indexed_write_that_is_read_afterwards_passes(task, record, replay):
    x, rows = torch.randn(2, 4), torch.tensor([3, 1])
    report = replay(record(None, lambda: torch.zeros(5, 4).index_add_(0, rows, x).sum(), task=task))
    assert (report["verdict"], report["coverage"]["checked"]) == ("rounding", 3)


def test_an_empty_result_is_judged_too(record, replay):
    x = torch.ones(4, dtype=torch.bfloat16)
    with spoilt(torch.ops.aten.silu.default, lambda y: y[:0]):
        run = record(None, lambda: (x[x < 0], F.silu(x)), task="tensor")
    assert causes(replay(run)) == {("silu", "shape")}


@tasks
def test_an_operator_as_its_own_reference_can_fail_but_not_pass(task, record, replay):
    for op in (kernels.double, torch.ops.replay_test.row_sum):
        npu_probe.register_reference(op, op)
    x = torch.randn(8, 8)
    report = replay(record(None, lambda: (kernels.double(x.t()), kernels.row_sum(x)), task=task))
    assert causes(report) == {("double", "noncontiguous")}
    assert causes(report, "unchecked") == {("row_sum", "own_reference")}


def test_a_statistics_dump_says_what_to_record(record):
    done = CliRunner().invoke(main, ["replay", str(record(None, lambda: torch.ones(3) + 1).path)])
    assert done.exit_code == 2 and 'task="tensor"' in done.output and "aten.add.Tensor (1)" in done.output


def test_damage_is_no_pass(record, replay):
    run = record(None, lambda: torch.ones(3) + 1, task="tensor")
    next(run.path.glob("*/tensors/*")).write_bytes(b"")
    assert replay(run)["verdict"] == "inconclusive"


def test_bad_references_are_refused(record, tmp_path):
    with pytest.raises(npu_probe.ProbeError, match="no operator"):
        npu_probe.register_reference("row_sum", sum)
    run = record(None, lambda: torch.ones(3), task="tensor")
    done = CliRunner().invoke(main, ["replay", str(run.path), "--references", str(tmp_path / "absent.py")])
    assert done.exit_code == 2 and "absent.py" in done.output


@pytest.mark.parametrize("op", ["aten.from_file.default", "aten._print.default", "aten.save.default", "this.x.default"])
def test_a_dump_cannot_touch_files_or_import(op, record, replay, tmp_path):
    run = record(None, lambda: torch.ones(3), task="tensor")
    edit(run, "aten.ones.default", op)
    edit(run, '"size":[3]', f'"filename":{json.dumps(str(tmp_path / "made"))},"shared":true,"size":3')
    assert replay(run)["unchecked"][0]["cause"] in ("not_allowed", "no_reference")
    edit(run, '"arguments":', '"flags":["check:{\\"state\\":\\"failed\\"}"],"arguments":')
    report = replay(run, "--repro", tmp_path / "repro")
    assert not (op.startswith("aten") and report["repro"])
    assert not (tmp_path / "made").exists() and "this" not in sys.modules


@pytest.mark.skipif(sys.platform != "linux", reason="the bound is a limit of Linux")
def test_a_dump_cannot_take_all_memory(record, replay):
    run = record(None, lambda: torch.ones(3), task="tensor")
    edit(run, '"size":[3]', f'"size":[{2**28}]')
    assert causes(replay(run, "--max-memory", 0.5), "unchecked") == {("ones", "too_large")}


def test_forged_indices_and_collectives_are_not_run(record, replay):
    gradient, ids = torch.ones(2, 3), torch.tensor([0, 7])
    run = record(None, lambda: torch.ops.aten.embedding_dense_backward(gradient, ids, 8, -1, True), task="tensor")
    edit(run, '"num_weights":8', '"num_weights":2')
    assert replay(run)["unchecked"][0]["cause"] == "argument"
    edit(run, '"arguments":', '"collective":{"group":"0","sequence":0},"arguments":')
    assert replay(run)["unchecked"][0]["cause"] == "collective"


def test_torchs_own_narrow_sums_are_a_note(record, replay):
    model, x = nn.Embedding(2, 64).bfloat16(), torch.randn(2048, 64, dtype=torch.bfloat16)
    report = replay(record(model, lambda: model(torch.arange(2048) % 2).backward(x), task="tensor"))
    assert report["verdict"] == "rounding" and "embedding_dense_backward" in report["notes"][0]


def test_check_keeps_the_run_and_saves_only_failures(record, replay):
    npu_probe.register_reference(kernels.double, lambda x: x * 2 + 0 * torch.rand(()))

    def train():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8))
        model(kernels.double(torch.randn(8, 6).t())).square().sum().backward()
        results.append([model[0].weight.grad, model[2].running_var, torch.get_rng_state()])

    results = []
    train()
    with pytest.warns(npu_probe.ProbeWarning, match="replay_test.double.default .* ignores strides"):
        checked = record(None, train, task="check")
    assert all(map(torch.equal, *results))
    ops = [each for each in checked.records() if each.kind == "op" and each.outputs]
    assert [each.op for each in ops if each.outputs[0].content.line.tensor and "double" in each.op]
    assert sum(file.stat().st_size for file in checked.path.glob("*/tensors/*")) < 1500
    offline = replay(record(None, train, task="tensor"))
    assert npu_probe.compare(checked.path, record(None, train).path).culprits == []
    references.registered.clear()
    assert replay(checked) == offline


def test_check_needs_operators(tmp_path):
    with pytest.raises(npu_probe.ProbeError, match="L1"):
        npu_probe.capture(tmp_path, task="check", level="L0")


@pytest.mark.slow
def test_repro_stands_alone_and_sees_a_fix(record, replay, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import npu_probe\nprint('hello')\nnpu_probe.register_reference('replay_test::double', lambda x: 2 * x)"
    )
    (tmp_path / "fixed.py").write_text(
        "import torch\n@torch.library.custom_op('replay_test::double', mutates_args=())\n"
        "def double(x: torch.Tensor) -> torch.Tensor: return x * 2"
    )
    x = torch.randn(8, 8, dtype=torch.bfloat16)
    run = record(None, lambda: kernels.double(x[:, 2:5]), task="tensor")
    (offline,) = replay(run, "--references", tmp_path / "mine.py", "--repro", tmp_path / "offline")["repro"]
    checked = record(None, lambda: kernels.double(x.t()), task="check")
    command = [sys.executable, "-m", "npu_probe", "replay", checked.path, "--repro", "live"]
    assert subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True).returncode == 1
    for script, module, code in ((offline, "tests.checking.kernels", 1), ("live/repro_1.py", "fixed", 0)):
        text = (tmp_path / script).read_text()
        assert "npu_probe" not in text and "replay_test" not in text
        command = [sys.executable, script, "--import", module]
        done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
        assert (done.returncode, done.stdout.split()[-1:]) == (code, [["RIGHT", "WRONG"][code]]), done.stderr


@pytest.mark.slow
def test_check_on_a_device(tmp_path, replay):
    pytest.importorskip("tests.fake_npu")
    source = """
        import torch, npu_probe
        from tests import fake_npu
        fake_npu.install()
        npu_probe.register_reference("aten::tanh", torch.sin)
        model = torch.nn.Linear(8, 8).to("npu")
        with npu_probe.capture(model, "run", task="check"):
            model(torch.ones(4, 8).to("npu")).t().tanh().sum().backward()
    """
    run_script(tmp_path, source)
    report = replay(npu_probe.load(tmp_path / "run"), "--repro", tmp_path / "repro")
    assert [each["op"] for each in report["culprits"]] == ["aten.tanh.default"]
    assert report["repro"] and not report["unchecked"] and not report["gaps"]
