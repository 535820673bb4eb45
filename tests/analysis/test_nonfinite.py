import json

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import npu_probe
from npu_probe.analysis.align.view import view_of
from npu_probe.analysis.single.nan import find_nonfinite, intended_calls
from npu_probe.cli import main
from tests.cases.planted import ACT, CASES
from tests.cases.workloads import Fn, train

each_level = pytest.mark.parametrize("level", ["L0", "L1", "mix"])


def around(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), Fn(lambda _, x: middle(x)), nn.Linear(16, 4))


def scratch(x):
    buffer = torch.empty(8, 32)
    buffer.numpy()[:] = torch.nan  # what the allocator might have left there
    buffer[:, :16] = x
    return (buffer * 2)[:, :16].clone()


HEALTHY = {
    "mask": lambda x: x.masked_fill(torch.eye(8, 16, dtype=torch.bool), -torch.inf).softmax(-1),
    "mask from a logarithm": lambda x: (x + (1 - torch.eye(8, 16)).log()).softmax(-1),
    "float16 mask that overflows": lambda x: ((x - 40).half() + torch.eye(8, 16).half() * -65504).float().softmax(-1),
    "scratch buffer": scratch,
}


@each_level
@pytest.mark.parametrize("name", HEALTHY)
def test_intended_values_are_not_blamed_and_do_not_stop_the_run(name, level, record):
    model = around(HEALTHY[name])
    with torch.no_grad():
        dump = record(model, lambda: model(torch.randn(8, 16)), level=level, on_nonfinite="raise")
    assert find_nonfinite(dump).verdict == "clean"


def with_last_column(change):
    def write(x):
        x = x * 1
        x[:, -1:] = change(x[:, -1:])
        return (x * 2).softmax(-1)

    return around(write)


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_a_mask_that_is_written_into_a_slice_is_a_mask(level, record):
    model = with_last_column(lambda _: -torch.inf)
    dump = record(model, lambda: model(torch.randn(8, 16)), level=level)
    found = find_nonfinite(dump)
    assert found.verdict == "clean" and not found.notes
    assert "1:aten.mul.Tensor:forward#1" in intended_calls(view_of(dump, 0, 0))


@pytest.mark.parametrize("level", ["L1", "mix"])
@pytest.mark.parametrize(
    ("change", "op", "says"),
    [
        (lambda x: (-x.abs()).log(), "log", "from finite inputs"),
        (lambda x: x * torch.nan, "mul", "an argument that is NaN"),
        (lambda x: torch.full_like(x, torch.nan), "copy_", "into a part of a tensor"),
    ],
)
def test_nan_in_a_slice_is_blamed_on_its_operator_and_placed_in_the_whole(level, record, change, op, says):
    model = with_last_column(change)
    (culprit,) = find_nonfinite(record(model, lambda: model(torch.randn(8, 16)), level=level, task="tensor")).culprits
    assert culprit.op.split(".")[1] == op and says in culprit.detail
    assert [extent.ranges for extent in culprit.where] == [((0, 7),), ((15, 15),)]


def test_a_dump_with_operators_is_not_told_to_record_them(record):
    model = with_last_column(lambda _: torch.nan)
    (culprit,) = find_nonfinite(record(model, lambda: model(torch.randn(8, 16)))).culprits
    assert culprit.module == "1" and "as a constant" in culprit.detail


def test_arithmetic_with_a_nan_argument_is_no_pass(record):
    model = around(lambda x: x * torch.nan)
    assert find_nonfinite(record(model, lambda: model(torch.randn(8, 16)))).verdict == "nonfinite"
    with pytest.raises(Exception, match="an argument that is NaN"):
        record(model, lambda: model(torch.randn(8, 16)), on_nonfinite="raise")


def test_nan_that_is_masked_away_is_a_note_until_backward_meets_it(record):
    model = around(lambda x: torch.where(x > 0, x.sqrt(), 0))
    forward = find_nonfinite(record(model, lambda: model(torch.randn(8, 16))))
    assert forward.verdict == "clean"
    assert "sqrt" in forward.notes[0]
    (culprit,) = find_nonfinite(record(model, lambda: train(model))).culprits
    assert (culprit.module, culprit.op) == ("1", "aten.sqrt.default")


FAULTS = {
    "invalid": (lambda x: x.log(), "aten.log.default", "forward"),
    "overflow": (lambda x: x * (x.half() * 1e3).square().mean(-1, True).rsqrt(), "aten.pow.Tensor_Scalar", "forward"),
    "infinite_input": (lambda x: x.masked_fill(x < 9, -torch.inf).softmax(-1), "aten._softmax.default", "forward"),
    "pole": (lambda x: x / x.relu(), "aten.div.Tensor", "forward"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_origin_and_cause(cause, record):
    middle, op, phase = FAULTS[cause]
    model = around(middle)
    (culprit,) = find_nonfinite(record(model, lambda: train(model))).culprits
    assert (culprit.module, culprit.op, culprit.phase, culprit.cause) == ("1", op, phase, cause)


@each_level
def test_origin_in_backward(level, record):
    model = around(lambda x: (x - x.detach()).sqrt())
    (culprit,) = find_nonfinite(record(model, lambda: train(model), level=level)).culprits
    assert (culprit.module, culprit.phase) == ("1", "backward")


@each_level
def test_nan_in_a_weight_or_in_the_data(level, record):
    model, x = around(torch.relu), torch.randn(8, 16)
    (culprit,) = find_nonfinite(record(model, lambda bad=x / 0 * 0: model(bad), level=level)).culprits
    assert culprit.cause == "input"
    model[2].bias.data[1] = torch.nan
    (culprit,) = find_nonfinite(record(model, lambda: model(x), level=level)).culprits
    assert (culprit.module, culprit.detail) == ("2", "The parameter 2.bias holds 1 NaN.")


@each_level
@pytest.mark.parametrize("name", ["nan", "fp16_overflow", "fp16", "sdpa_bf16"])
def test_planted_cases(name, level, record):
    result = find_nonfinite(record(*CASES[name].prepare("target"), level=level))
    assert [culprit.module for culprit in result.culprits] == [ACT] * (CASES[name].culprit is not None)
    assert not result.gaps


def test_command_and_raise_give_the_same_report(tmp_path, record):
    model, x = around(torch.log), torch.randn(8, 16)
    dump = record(model, lambda: model(x))
    outcome = CliRunner().invoke(main, ["nan", str(dump.path)])
    with pytest.raises(npu_probe.ProbeError) as stopped, npu_probe.capture(model, tmp_path / "x", on_nonfinite="raise"):
        model(x)
    assert outcome.exit_code == 1
    assert outcome.output.splitlines()[:5] == str(stopped.value).splitlines()[:5]
    as_json = json.loads(CliRunner().invoke(main, ["nan", "--json", str(dump.path)]).output)
    assert (as_json["verdict"], as_json["path"]) == (
        "nonfinite",
        ["1:aten.log.default:forward", "2:aten.addmm.default:forward"],
    )
    assert find_nonfinite(npu_probe.load(tmp_path / "x")).culprits[0].op == "aten.log.default"


def test_what_was_not_measured_is_no_pass(record):
    model = around(torch.log)
    dump = record(model, lambda: train(model), task="structure")
    assert CliRunner().invoke(main, ["nan", str(dump.path)]).exit_code == 2
