"""What a follower takes over, what it leaves alone, and what it says when it cannot follow."""

import json

import pytest
import torch
from torch import nn

import npu_probe
from npu_probe.errors import ConfigError, DumpError
from tests.cases.workloads import Fn
from tests.following.support import BF16, modules, plant

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(1))


def mlp(dtype=torch.float32, width=32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, width), nn.Tanh(), nn.Linear(width, 32)).to(dtype)


def both(build, call=lambda model, x: model(x).float().square().sum().backward()):
    def run(is_target, capture):
        torch.manual_seed(0)
        dtype = BF16 if is_target else torch.float32
        model, x = build(is_target).to(dtype), X.to(dtype, copy=True)
        with capture(model):
            call(model, x)

    return run


@pytest.fixture
def leader(tmp_path):
    model = mlp(BF16)
    with npu_probe.capture(model, tmp_path / "leader", level="L0", task="tensor") as probe:
        for _ in range(2):
            model(X.to(BF16))
            probe.step()
    return tmp_path / "leader"


def test_the_follower_gives_the_leaders_result_in_its_own_dtype_and_keeps_the_users_data(leader, tmp_path):
    files = {path: path.read_bytes() for path in leader.rglob("*") if path.is_file()}
    model, x = mlp(), X.clone()
    with npu_probe.capture(model, tmp_path / "follower", follow=leader, steps=[0]):
        result = model(x)
    assert result.dtype == torch.float32 and torch.equal(result, mlp(BF16)(X.to(BF16)).float()) and torch.equal(x, X)
    assert {path: path.read_bytes() for path in leader.rglob("*") if path.is_file()} == files
    assert npu_probe.load(tmp_path / "follower").header().config["level"] == "L0"
    with pytest.warns(npu_probe.ProbeWarning, match="taken over its weights"):
        model.state_dict()


@pytest.mark.parametrize("level", ["L0", "mix"])
@pytest.mark.parametrize("faulty", [None, "first", "skip", "act", "last", ""])
def test_aliases_and_writes_in_place_keep_each_error_where_it_arose(level, faulty, follow):
    def forward(self, x):
        hidden = self.first(x)
        residual = self.skip(hidden)  # the same tensor, unless it is the faulty one
        branch = hidden * 2
        self.act(branch)
        branch = self.last(branch * (1.03 if self._is_faulty else 1))
        branch += residual
        return branch + hidden

    def build(is_target):
        wrong = faulty if is_target else None
        skip = Fn(lambda _, x: x * 1.03 if wrong == "skip" else x)
        act = Fn(lambda _, x: x.relu_().data.mul_(1.03 if wrong == "act" else 1.0) is None or x)
        model = Fn(forward, first=nn.Linear(32, 32), skip=skip, act=act, last=nn.Linear(32, 32))
        model._is_faulty = wrong == ""
        if wrong in ("first", "last"):
            plant(model, wrong, 0.03)
        return model

    result = follow(both(build), level)
    assert modules(result) == ([] if faulty is None else [faulty]) and not result.gaps, str(result)


def test_a_cache_that_is_handed_in_is_written_and_followed(follow):
    def build(is_target):
        def write(self, x, cache, rows):
            cache[len(rows)] = self.key(x).sum(0)
            rows.append(x)
            return cache[: len(rows)].sum(0)

        return Fn(write, key=nn.Linear(32, 32))

    seen = []

    def call(model, x):
        cache, rows = x.new_zeros(4, 32), []
        with torch.no_grad():
            for number in range(4):
                model(x + number, cache, rows)
        seen.append((cache.float(), len(rows)))

    assert follow(both(build, call)).passed
    assert torch.equal(seen[0][0], seen[1][0]) and seen[1][1] == 4


def test_one_tensor_that_is_given_three_times_stays_one(follow):
    def build(is_target):
        return Fn(lambda self, x: self.attention(x, x, x)[0], attention=nn.MultiheadAttention(32, 4))

    assert follow(both(build), "mix").passed


def test_a_traced_function_is_followed(follow):
    class Kernels:
        gate = staticmethod(torch.sigmoid)

    def run(is_target, capture):
        torch.manual_seed(0)
        Kernels.gate = staticmethod(lambda x: x.sigmoid() * (1.02 if is_target else 1))
        model = Fn(lambda self, x: Kernels.gate(self.first(x)) * 3, first=nn.Linear(32, 32)).to(BF16)
        with capture(model) as probe:
            probe.trace(Kernels, "gate")
            model(X.to(BF16))

    assert modules(follow(run)) == ["(gate)"]


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_what_leaves_a_stage_is_followed(level, follow):
    def run(is_target, capture):
        def forward(self, x):
            for name in ("first", "second", "third"):
                with probe.stage(name):
                    x = x.sin() * (1.02 if is_target and name != "second" else 1)
            return x * 2

        model = Fn(forward)
        with capture(model) as probe:
            model(X.to(BF16) if is_target else X)

    assert sorted(modules(follow(run, level))) == ["(first)", "(third)"]


def test_a_weight_that_differs_by_more_than_rounding_is_a_finding(follow):
    def build(is_target):
        model = mlp()
        model[0].weight.data.mul_(1.01 if is_target else 1.0)
        return model

    assert [(each.cause, each.parameter) for each in follow(both(build)).culprits] == [("weight", "0.weight")]


def test_a_wrong_update_is_found_once_and_later_steps_are_sharp(follow):
    def run(is_target, capture):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with capture(model) as probe:
            for step in range(3):
                model(X).square().mean().backward()
                if is_target and step == 0:
                    model[2].bias.grad.mul_(1.01)
                optimizer.step()
                optimizer.zero_grad()
                probe.step()

    result = follow(run)
    assert [(each.parameter, each.step) for each in result.culprits] == [("2.bias", 0)], str(result)


def test_other_shapes_are_said_and_judged_as_in_a_free_run(leader, tmp_path):
    model = mlp(width=48)
    with (
        pytest.warns(npu_probe.ProbeWarning, match=r"`output` of 0 has the shape \[16, 48\], and \[16, 32\]"),
        npu_probe.capture(model, tmp_path / "follower", follow=leader, steps=[0]),
    ):
        model(X)
    assert modules(npu_probe.compare(leader, tmp_path / "follower", steps=0))[0] == "0"


def test_another_model_is_said_and_is_no_pass(leader, tmp_path):
    model = Fn(lambda self, x: self.other(x), other=nn.Linear(32, 32))
    with (
        pytest.warns(npu_probe.ProbeWarning, match="has no call 0 of other"),
        npu_probe.capture(model, tmp_path / "follower", follow=leader, steps=[0]),
    ):
        model(X)
    assert not npu_probe.compare(leader, tmp_path / "follower", steps=0).passed


@pytest.mark.parametrize(("steps", "words"), [(1, "ended without following step 1"), (3, "has no step 2")])
def test_a_run_of_another_length_is_said_and_is_no_pass(steps, words, leader, tmp_path):
    model = mlp()
    with (
        pytest.warns(npu_probe.ProbeWarning, match=words),
        npu_probe.capture(model, tmp_path / "follower", follow=leader) as probe,
    ):
        for _ in range(steps):
            model(X)
            probe.step()
    result = npu_probe.compare(leader, tmp_path / "follower")
    assert result.verdict == "inconclusive" and any(words in note for note in result.notes)


def test_a_follower_is_a_free_run_beside_any_other_dump(leader, tmp_path, record):
    model, other = mlp(), mlp(BF16)
    with npu_probe.capture(model, tmp_path / "follower", follow=leader, steps=[0]):
        model(X)
    result = npu_probe.compare(record(other, lambda: other(X.to(BF16)), level="L0"), tmp_path / "follower")
    assert result.passed and not result.followed
    assert any("--task tensor" in note and "--follow" in note for note in result.notes)


@pytest.mark.parametrize("options", [{}, {"task": "tensor", "level": "L1"}])
def test_a_dump_without_tensors_of_modules_is_refused(options, record, tmp_path):
    model = mlp()
    dump = record(model, lambda: model(X), **options)
    with pytest.raises(DumpError, match=r"holds no tensors of modules.*--task tensor"):
        npu_probe.capture(model, tmp_path / "follower", follow=dump.path)
    assert not (tmp_path / "follower").exists()


def test_the_followed_dump_is_never_the_one_to_write(leader):
    with pytest.raises(ConfigError, match="folder of its own"):
        npu_probe.capture(mlp(), leader, follow=leader, overwrite=True)
    assert npu_probe.load(leader).steps[:2] == [0, 1]


def test_the_load_section_of_msprobe_follows(leader, tmp_path):
    file, model = tmp_path / "config.json", mlp()
    load = {"path": str(leader), "modules": ["Module.0.Linear.forward.0"], "step": [0]}
    file.write_text(json.dumps({"task": "statistics", "dump_path": str(tmp_path / "follower"), "load": load}))
    with npu_probe.capture(model, config=file):
        model(X)
    result = npu_probe.compare(leader, tmp_path / "follower", steps=0)
    assert result.followed and result.passed, str(result)
