"""Small pairs of runs with a known answer, from recording to verdict. Each shows one way to a wrong verdict."""

import copy
import csv
import json
import threading

import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_probe
from npu_probe.cli import main
from tests.cases.workloads import Fn

IDS = torch.randint(1, 256, (2, 8), generator=torch.Generator().manual_seed(1))
LEFT_PADDED = torch.tensor([[0] * 3 + [1] * 5, [1] * 8])
PASSES = ("identical", "rounding")
each_level = pytest.mark.parametrize("level", ["L0", "mix"])


def llama(dtype=torch.float32, attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(**sizes, **heads, initializer_range=0.1, attn_implementation=attention)
    return hf.LlamaForCausalLM(config).to(dtype).eval()


def normalised_mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 4))


def first(target, reference):
    """The first culprit's module and phase, or the verdict if there is no culprit."""
    result = npu_probe.compare(target, reference)
    return (result.culprits[0].module, result.culprits[0].phase) if result.culprits else result.verdict


# Faults that must not pass.


@each_level
def test_a_weight_gets_no_gradient(record, level):
    reference, x = normalised_mlp(), torch.randn(32, 64)
    target = copy.deepcopy(reference)
    target[1].weight.requires_grad_(False)
    dumps = [record(m, lambda m=m: m(x).square().sum().backward(), level=level) for m in (target, reference)]
    assert first(*dumps) == first(*reversed(dumps)) == ("1", "backward")


@each_level
def test_a_second_result_is_missing(record, level):
    x, models = torch.randn(32, 64), [Fn(lambda _, x: (x * 2, None)), Fn(lambda _, x: (x * 2, x.softmax(-1)))]
    dumps = [record(m, lambda m=m: m(x), level=level) for m in models]
    assert first(*dumps) == first(*reversed(dumps)) == ("", "forward")


@pytest.mark.parametrize("factor", [None, 3], ids=["unwritten", "wrong"])
def test_a_kernel_that_the_dispatcher_cannot_see(record, factor):
    """Triton and pybind kernels write into memory from `empty`."""

    def dump(factor):
        def launch(_, x):
            out = torch.empty_like(x)
            if factor:
                out.numpy()[:] = x.numpy() * factor
            return out

        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 64), Fn(launch)).requires_grad_(False), torch.randn(32, 64)
        return record(model, lambda: model(x))

    assert first(dump(factor), dump(2)) == ("1", "forward")


def test_a_write_to_a_cache_that_this_step_does_not_read(record):
    def dump(alpha):
        def store(_, x):
            cache.index_add_(0, torch.arange(4), x, alpha=alpha)
            return x + 1

        model, cache, x = Fn(store), torch.zeros(8, 64), torch.ones(4, 64)
        return record(model, lambda: model(x))

    assert first(dump(5.0), dump(2.0)) == ("", "forward")


def test_vectors_are_updated_uphill(record):
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.add_(p.grad, alpha=0.1 if p.dim() == 1 and p.dtype == torch.float32 else -0.1)

    def train(model):
        optimizer = Descent(model.parameters(), {})
        model(x.to(model[0].weight.dtype)).square().mean().backward()
        optimizer.step()

    model, x = normalised_mlp(), torch.randn(32, 64)
    dumps = [record(m, lambda m=m: train(m), level="L0") for m in (model, copy.deepcopy(model).double())]
    assert first(*dumps)[1] == "optimizer"


@torch.library.custom_op("verdicts::route", mutates_args=())
def route(scores: torch.Tensor) -> torch.Tensor:
    return scores.argmin(-1) if scores.dtype == torch.float32 else scores.argmax(-1)


def test_a_wrong_choice_is_no_flip(record):
    members = {"gate": nn.Linear(64, 8), "router": Fn(lambda _, scores: route(scores)), "experts": nn.Embedding(8, 64)}
    model, x = Fn(lambda self, x: x + 0.12 * self.experts(self.router(self.gate(x))), **members), torch.randn(64, 64)
    wide = copy.deepcopy(model).double()
    assert first(record(model, lambda: model(x)), record(wide, lambda: wide(x.double()))) == ("router", "forward")


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@torch.no_grad()
def test_left_padding_hides_no_bug(record, task):
    def dump(model):
        return record(model, lambda: model(IDS * LEFT_PADDED, attention_mask=LEFT_PADDED, use_cache=False), task=task)

    target, reference = llama(torch.bfloat16), llama(attention="eager")
    mlp = target.model.layers[1].mlp
    mlp.forward = lambda x, forward=mlp.forward: forward(x.roll(1, -1) * 0.25 + x * 0.97)
    answer = first(dump(target), dump(reference))
    assert answer == ("model.layers.1.mlp", "forward") or (task, answer) == ("statistics", "inconclusive")


@torch.library.custom_op("verdicts::large", mutates_args=())
def large(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1000) * torch.rand(())


@pytest.mark.filterwarnings("ignore::npu_probe.ProbeWarning")
def test_the_table_calls_no_unmeasured_result_equal(record, tmp_path):
    model, x = Fn(lambda _, x: large(x)), torch.randn(8)
    dumps = [record(model, lambda: model(x), max_tensor_bytes=1024, exclude="aten.*") for _ in range(2)]
    assert npu_probe.compare(*dumps, csv=tmp_path / "table.csv").verdict == "inconclusive"
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
        assert {row["call_result"] for row in csv.DictReader(file)} == {"unchecked"}


# Healthy pairs that must not be blamed.


@torch.no_grad()
def test_a_module_flattens_its_tokens_inside(record):
    model = llama()
    reference, mlp = record(model, lambda: model(IDS)), model.model.layers[1].mlp
    mlp.forward = lambda x, forward=mlp.forward: forward(x.flatten(0, 1)).view_as(x)
    assert first(record(model, lambda: model(IDS)), reference) in PASSES


def test_a_static_cache_against_a_dynamic_one(record):
    def dump(**cache):
        options = {"attention_mask": LEFT_PADDED, "max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
        return record(model, lambda: model.generate(IDS * LEFT_PADDED, **options, **cache), step_on="forward")

    model = llama()
    assert first(dump(cache_implementation="static", disable_compile=True), dump()) in PASSES


def test_a_cast_of_the_input_in_one_run_only(record):
    def serve(model):
        for _ in range(2):
            model(x.to(model[0].weight.dtype).unsqueeze(0)).float().clone()

    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()).requires_grad_(False), torch.randn(4, 16)
    dumps = [record(m, lambda m=m: serve(m), step_on="forward") for m in (copy.deepcopy(model).bfloat16(), model)]
    assert first(*dumps) in PASSES


def test_threads_serve_the_same_requests_in_another_order(record):
    def serve(order):
        def answer(request, turn):
            turns[turn].wait()
            model(requests[request])
            turns[turn + 1].set()

        turns = [threading.Event() for _ in range(len(order) + 1)]
        threads = [threading.Thread(target=answer, args=(request, order.index(request))) for request in sorted(order)]
        for thread in threads:
            thread.start()
        turns[0].set()
        for thread in threads:
            thread.join()

    model, requests = nn.Linear(8, 8), torch.randn(4, 2, 8)
    dumps = [record(model, lambda order=order: serve(order)) for order in ([0, 1, 2, 3], [1, 0, 2, 3])]
    assert first(*dumps) in PASSES


# The right place, and the right reason.


def test_rounding_flips_a_generated_token(record):
    def generate(model, ids, tokens):
        mask = torch.ones_like(ids)
        return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0)

    models = llama(torch.bfloat16), llama()
    prompts = (torch.randint(1, 256, (1, 6), generator=torch.Generator().manual_seed(n)) for n in range(13, 500))
    ids = next(ids for ids in prompts if not torch.equal(*(generate(m, ids, 3) for m in models)))
    result = npu_probe.compare(*(record(m, lambda m=m: generate(m, ids, 4), step_on="forward") for m in models))
    assert {culprit.cause for culprit in result.culprits} == {"flip"}


@torch.library.custom_op("verdicts::rms_norm", mutates_args=())
def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (x * scale), scale


def backward_without_one_term(ctx, gradient, _):
    x, weight, scale = ctx.saved_tensors
    return scale * gradient * weight, (gradient * x * scale).sum((0, 1))


rms_norm.register_autograd(
    backward_without_one_term, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1])
)


def test_a_wrong_backward_is_not_blamed_on_its_forward(record):
    target, reference = llama(), llama()
    norm = target.model.layers[1].input_layernorm
    norm.forward = lambda x: rms_norm(x, norm.weight)[0]
    dumps = [record(m, lambda m=m: m(IDS, labels=IDS, use_cache=False).loss.backward()) for m in (target, reference)]
    assert first(*dumps) == ("model.layers.1.input_layernorm", "backward")


def test_a_recomputation_draws_another_mask(record):
    def dump(preserve):
        torch.manual_seed(0)
        block, x = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 32)), torch.randn(8, 32)
        model = Fn(lambda _, x: checkpoint(block, x, use_reentrant=False, preserve_rng_state=preserve), block=block)
        return record(model, lambda: model(x).square().sum().backward())

    assert "recomput" in npu_probe.compare(dump(False), dump(True)).culprits[0].detail.lower()


def test_a_gradient_above_the_size_limit_is_not_blamed_on_the_optimizer(record):
    def dump(factor):
        def train():
            model(torch.arange(8)).square().sum().backward()
            optimizer.step()

        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model[0].weight.register_hook(lambda gradient: gradient * factor)
        return record(model, train, max_tensor_bytes=10_000)

    assert first(dump(-5.0), dump(1.0)) == ("0", "backward")
    report = json.loads(CliRunner().invoke(main, ["nan", str(dump(torch.nan).path), "--json"]).stdout)
    assert report["culprits"][0]["phase"] == "backward"
