"""Each excuse of the judge must be earned: faults that resemble what it excuses, and healthy pairs that need it."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import npu_probe
from tests.cases import parallel_inputs

PASSES = ("identical", "rounding")
BF16, FP16 = torch.bfloat16, torch.float16
LABELS = torch.arange(16) % 8


def rand(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


X = [rand(16, 16, seed=i) for i in range(16)]


@pytest.fixture
def compare(tmp_path):
    """`run(is_target, capture)` is called once for each side, with the same seed."""

    def both(run, level="mix", task="statistics", swap=False):
        paths = [tmp_path / "target", tmp_path / "reference"]
        for path, is_target in zip(paths, (True, False), strict=True):
            torch.manual_seed(0)
            run(is_target, functools.partial(npu_probe.capture, dump_path=path, level=level, task=task, overwrite=True))
        return npu_probe.compare(*(paths[::-1] if swap else paths))

    return both


class Fn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8))


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0)
    return transformers.LlamaForCausalLM(config), torch.randint(1, 64, (2, 6))


def train(model, capture, steps=1, optimizer=None, before_step=None, zero=True):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    with capture(model) as probe:
        for x in X[:steps]:
            F.cross_entropy(model(x), LABELS).backward()
            if before_step:
                before_step()
            optimizer.step()
            if zero:
                optimizer.zero_grad()
            probe.step()


# Gradients that one run changes before the step


def test_forgotten_unscale(compare):
    """The target calls optimizer.step() for scaler.step(): its update is 1024 times too large."""

    def run(bug, capture):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024.0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with capture(model):
            scaler.scale(F.cross_entropy(model(X[0]), LABELS)).backward()
            optimizer.step() if bug else scaler.step(optimizer)

    assert compare(run, "L0").verdict == "diverged"


def forgets_to_clip(bug, capture):
    model = mlp()
    train(model, capture, 4, before_step=lambda: bug or nn.utils.clip_grad_norm_(model.parameters(), 0.1))


def test_forgotten_clipping(compare):
    """Four fp32 updates are each 10 times too large."""
    assert compare(forgets_to_clip, "L0").verdict == "diverged"


def test_gradient_overwritten_by_a_kernel_in_the_second_argument(compare):
    """A NumPy write zeroes half of a `.grad` of the reference."""

    def run(bug, capture):
        model = mlp()
        train(model, capture, before_step=lambda: bug and model[0].weight.grad.numpy()[:16].fill(0))

    assert compare(run, swap=True).verdict == "diverged"


# Gradients without module records


def test_l1_forgotten_clipping(compare):
    """The updates are 10 times too large."""
    assert compare(forgets_to_clip, "L1").verdict not in PASSES


def test_l1_forgotten_zero_grad(compare):
    """Gradients pile up over three fp32 steps."""
    assert compare(lambda bug, capture: train(mlp(), capture, 3, zero=not bug), "L1").verdict not in PASSES


def gain_with_wrong_gradient(wrong, dtype):
    def run(bug, capture):
        class Multiply(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, gain):
                ctx.save_for_backward(x, gain)
                return x * gain

            @staticmethod
            def backward(ctx, grad):
                x, gain = ctx.saved_tensors
                return grad * gain, (grad * (wrong(x) if bug else x)).sum(0)

        class Gain(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(torch.ones(32))

            def forward(self, x):
                return Multiply.apply(x, self.gain)

        model = nn.Sequential(nn.Embedding(50, 32), Gain(), nn.Linear(32, 8))
        nn.init.normal_(model[0].weight, std=0.02)
        optimizer, ids = torch.optim.Adam(model.to(dtype).parameters(), 1e-2), torch.arange(16)
        with capture(model):
            F.cross_entropy(model(ids).float(), LABELS).backward()
            optimizer.step()

    return run


def test_l1_unrelated_vector_gradient(compare):
    """In fp32 a gain's gradient is 200% off."""
    assert compare(gain_with_wrong_gradient(lambda x: x.flip(0), torch.float32), "L1").verdict not in PASSES


# Updates that one run lacks


@pytest.mark.parametrize("swap", [False, True])
def test_parameter_left_out_of_the_optimizer(compare, swap):
    """0.weight has a gradient and is never updated."""

    def run(bug, capture):
        model = mlp()
        train(model, capture, optimizer=torch.optim.SGD(list(model.parameters())[int(bug) :], 0.1))

    assert compare(run, swap=swap).verdict == "diverged"


# State that a module keeps without writing in place


def test_a_slice_of_everything_is_no_hidden_state(compare):
    def run(is_target, capture):
        model = Fn(lambda x: (x.exp().narrow(1, 0, 16) if is_target else x.exp()).sin())
        with capture(model):
            model(X[0])

    assert compare(run).verdict == "identical"


def test_dynamic_cache_holds_wrong_keys(compare):
    """After a prefill the DynamicCache holds its keys in reverse order."""

    def run(bug, capture):
        (model, ids), cache = llama(), transformers.DynamicCache()
        update = cache.update

        def store(keys, values, layer, *rest, **named):
            result = update(keys, values, layer, *rest, **named)
            if bug:
                cache.layers[layer].keys = result[0].flip(2)
            return result

        cache.update = store
        with capture(model), torch.no_grad():
            model(ids, past_key_values=cache)

    assert compare(run).verdict not in PASSES


def test_growing_cache_is_given_the_wrong_tensor(compare):
    """`cache.keys = cat(...)` appends the input for the key, and nothing reads the result."""

    class Cache:
        keys = rand(2, 16)

    def run(bug, capture):
        class Layer(nn.Module):
            def __init__(self):
                super().__init__()
                self.key = nn.Linear(16, 16)

            def forward(self, x, cache):
                key = self.key(x)
                cache.keys = torch.cat([cache.keys, x if bug else key])
                return key

        model = Layer()
        with capture(model), torch.no_grad():
            model(X[0], Cache())

    assert compare(run).verdict not in PASSES


def test_reassigned_buffer(compare):
    """`self.mean = ...` gives a registered buffer the wrong sign."""

    def run(bug, capture):
        class Tracker(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.zeros(16))

            def forward(self, x):
                self.mean = 0.9 * self.mean + (-0.1 if bug else 0.1) * x.mean(0)
                return x - 1

        model = Tracker()
        with capture(model):
            model(X[0])

    assert compare(run, "L0").verdict not in PASSES


# What is no leftovers


def test_codebook_that_was_not_loaded(compare):
    """An EMA buffer is zeros in the target in both steps, and all of it is read by `lerp_`."""

    def run(bug, capture):
        class Codebook(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("codes", torch.zeros(16, 16) if bug else rand(16, 16, seed=99))

            def forward(self, x):
                self.codes.lerp_(x, 0.01)
                return x * 2

        model = Codebook()
        with capture(model) as probe:
            for x in X[:2]:
                model(x)
                probe.step()

    assert compare(run, "L0").verdict not in PASSES


class Writer(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.key, self.write = nn.Linear(16, 16), write

    def forward(self, x, state):
        key = self.key(x)
        self.write(state, key)
        return key


def test_accumulator_full_of_nan(compare):
    """An accumulator that was never zeroed is all NaN before and after the call."""

    def run(bug, capture):
        model, state = Writer(torch.Tensor.add_), torch.full((16, 16), math.nan if bug else 0.0)
        with capture(model), torch.no_grad():
            model(X[0], state)

    assert compare(run, "L0").verdict not in PASSES


def test_zeros_written_to_a_cache_with_leftovers(compare):
    """At L0 the write cannot be told from the leftovers, and a pass must say so."""

    def run(bug, capture):
        model = Writer(lambda cache, key: cache[:16].copy_(key * 0 if bug else key))
        cache = rand(32, 16, seed=50 + bug)
        with capture(model), torch.no_grad():
            model(X[0], cache)

    assert compare(run).verdict not in PASSES
    assert compare(run, "L0").resolution.worst == math.inf


# What is no flip


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_wrong_experts_in_a_decode_step(compare, task):
    """bf16 twins with bit-equal scores: every expert of the one token is wrong, and the result is 15% off."""

    def run(bug, capture):
        class Router(nn.Module):
            def __init__(self):
                super().__init__()
                self.scores = nn.Linear(16, 8)

            def forward(self, x):
                weights, chosen = self.scores(x).softmax(-1).topk(2)
                return weights, 7 - chosen if bug else chosen

        class Experts(nn.Module):
            def __init__(self):
                super().__init__()
                self.router, self.weight = Router(), nn.Parameter(rand(8, 16, 16) / 10)

            def forward(self, x):
                weights, chosen = self.router(x)
                return x + (torch.einsum("tkij,tj->tki", self.weight[chosen], x) * weights[..., None]).sum(1)

        model, x = nn.Sequential(Experts(), nn.Linear(16, 16)).to(BF16), X[0][:1].to(BF16)
        with capture(model), torch.no_grad():
            model(x)

    assert compare(run, task=task).verdict == "diverged"


def test_sampler_kernel_picks_the_worst_token(compare):
    """From bit-equal bf16 logits a custom operator gives the argmin for both requests."""
    is_broken = [False]

    @torch.library.custom_op("excuses::greedy", mutates_args=())
    def greedy(logits: torch.Tensor) -> torch.Tensor:
        return logits.argmin(-1) if is_broken[0] else logits.argmax(-1)

    def run(bug, capture):
        model, x, is_broken[0] = mlp().to(BF16), X[0][:2].to(BF16), bug
        with capture(model), torch.no_grad():
            greedy(model(x)).tolist()

    assert compare(run).verdict == "diverged"


# What is no padding


def mask_tokens(bug, capture):
    class MaskTokens(nn.Module):
        def forward(self, x, mask):
            return torch.where(mask[..., None] > 0, x, math.nan if bug else 1.0)

    model, mask = MaskTokens(), torch.ones(2, 8)
    mask[0, 3:] = 0
    with capture(model):
        model(X[0].view(2, 8, 16), mask)


def test_nan_in_masked_tokens(compare):
    """A masked autoencoder's mask token is NaN."""
    assert compare(mask_tokens, "L0", "tensor").verdict == "diverged"


def test_mask_is_not_applied(compare):
    """A module whose job is to zero masked rows does not, and there is no attention at all."""

    def run(bug, capture):
        class Zero(nn.Module):
            def forward(self, x, mask):
                return x * (1 if bug else mask[..., None])

        model, mask = Zero(), torch.ones(2, 8)
        mask[0, 3:] = 0
        with capture(model):
            model(X[0].view(2, 8, 16), mask)

    assert compare(run, task="tensor").verdict == "diverged"


# Other allowances that nothing has earned


def test_small_vector_gradient_is_taken_for_a_true_zero(compare):
    """bf16 twins with equal inputs: a gain's gradient is unrelated."""
    assert compare(gain_with_wrong_gradient(lambda x: x.flip(0), BF16)).verdict not in PASSES


def test_large_inputs_excuse_any_small_result(compare):
    """fp32: a parameter-free module scales timestamps to [0, 1], half as much in the target."""

    def run(bug, capture):
        model, stamps = Fn(lambda t: t / (4e9 if bug else 2e9)), 1.7e9 + 1e8 * rand(4, 16)
        with capture(model):
            model(stamps)

    assert compare(run, "L0").verdict == "diverged"


def test_weight_changes_between_inference_steps(compare):
    """bf16 against fp32, no backward pass anywhere: a weight that is 20% off."""

    def run(bug, capture):
        model = mlp().to(BF16 if bug else torch.float32)
        xs = [x.to(model[0].weight.dtype) for x in X[:2]]
        with capture(model) as probe, torch.no_grad():
            model(xs[0])
            probe.step()
            if bug:
                probe.pause()
                model[3].weight.mul_(1.2)
                probe.resume()
            model(xs[1])

    assert compare(run).verdict == "diverged"


def test_inputs_drift_apart_over_steps(compare):
    """bf16 twins, stateless: the data's scale creeps until the results are 40% apart."""

    def run(bug, capture):
        model = nn.Linear(16, 16).to(BF16)
        xs = [X[0].to(BF16) * (1.012 ** (0.3 * i * i) if bug else 1) for i in range(11)]
        with capture(model) as probe, torch.no_grad():
            for x in xs:
                model(x)
                probe.step()

    assert compare(run, "L0").verdict not in PASSES


def test_fp16_gradients_all_underflow(compare):
    """Without a scaler every fp16 gradient is lost, and Adam moves nothing in the target."""

    def run(bug, capture):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-15)
        with capture(model):
            with torch.autocast("cpu", FP16, enabled=bug):
                loss = F.cross_entropy(model(X[0]).float(), LABELS)
            (loss * 2e-7).backward()
            optimizer.step()

    assert compare(run).verdict not in PASSES


# Healthy pairs


def scaled(scales):
    def run(is_target, capture):
        model, scale = mlp(), scales[not is_target]
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=bool(scale))
        with capture(model):
            scaler.scale(F.cross_entropy(model(X[0]), LABELS)).backward()
            scaler.step(optimizer)
            scaler.update()

    return run


def test_l1_scaler_against_none(compare):
    assert compare(scaled((1024.0, None)), "L1").verdict in PASSES


def test_two_scalers_with_different_scales(compare):
    """Both scales are divided out again."""
    assert compare(scaled((4096.0, 256.0))).verdict in PASSES


def test_explicit_default_is_no_setting(compare):
    """Sparse against dense embedding: the dispatcher names `scale_grad_by_freq` in one run only."""

    def run(is_target, capture):
        model = nn.Sequential(nn.Embedding(50, 16, sparse=is_target), nn.Linear(16, 8))
        model.to(BF16 if is_target else torch.float32)
        with capture(model):
            model(LABELS)

    assert compare(run).verdict in PASSES


def test_l1_checkpointed_bf16_llama(compare):
    """bf16 with checkpointing against plain fp32."""

    def run(is_target, capture):
        model, ids = llama()
        if is_target:
            model.to(BF16).gradient_checkpointing_enable()
        with capture(model):
            model(ids, labels=ids).loss.backward()

    assert compare(run, "L1").verdict in PASSES


def test_l1_max_pool_under_autocast(compare):
    """Ties in the pool move gradients."""

    def run(is_target, capture):
        layers = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
        model = nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *layers, nn.Linear(32, 8))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        with capture(model) as probe:
            for x in X[:6]:
                with torch.autocast("cpu", BF16, enabled=is_target):
                    loss = F.cross_entropy(model(x).float(), LABELS)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                probe.step()

    assert compare(run, "L1").verdict in PASSES


def test_zero_grad_in_place_against_none(compare):
    """`set_to_none=False` in one run changes no bit."""

    def run(is_target, capture):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with capture(model) as probe:
            for x in X[:2]:
                F.cross_entropy(model(x), LABELS).backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=not is_target)
                probe.step()

    assert compare(run).verdict in PASSES


# Places and words


def test_a_smaller_gradient_is_not_reversed(compare):

    def run(bug, capture):
        model = mlp()
        train(model, capture, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01 if bug else 1e9))

    assert "opposite" not in compare(run, "L0").culprits[0].detail


def test_wrong_residual_is_the_parents(compare):
    """The parent hands a fused add-and-norm the negated residual."""

    def run(bug, capture):
        class AddNorm(nn.Module):
            def forward(self, x, residual):
                return F.rms_norm(residual.add_(x), (16,))

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear, self.norm = nn.Linear(16, 16), AddNorm()

            def forward(self, x):
                return self.norm(self.linear(x), x * (-1 if bug else 1))

        model = Block()
        with capture(model), torch.no_grad():
            model(X[0])

    assert compare(run, "L0").culprits[0].module == ""


def test_l1_wrong_operand_does_not_blame_its_maker(compare):
    """`cat` is given another tensor than the result of `addmm`, which is right."""

    def run(bug, capture):
        class Layer(nn.Module):
            def __init__(self):
                super().__init__()
                self.key = nn.Linear(16, 16)

            def forward(self, x):
                key = self.key(x)
                return torch.cat([key, key if bug else x])

        model = Layer()
        with capture(model), torch.no_grad():
            model(X[0])

    assert compare(run, "L1").culprits[0].module == ""


# Compiled against eager


def compiled_against_eager(tmp_path, make):
    torch._dynamo.reset()
    torch.manual_seed(0)
    options = {"dump_path": str(tmp_path / "target"), "inner": "aot_eager"}
    torch.compile(make(True), backend="npu_probe", options=options)(X[0])
    npu_probe.flush()
    torch.manual_seed(0)
    model = make(False)
    with npu_probe.capture(model, tmp_path / "reference"):
        model(X[0])
    return npu_probe.compare(tmp_path / "target", tmp_path / "reference")


@pytest.mark.slow
def test_compiled_model_lacks_a_result(tmp_path):
    """The compiled model returns one tensor and the eager one two."""

    def make(bug):
        return nn.Sequential(nn.Linear(16, 16), Fn(lambda y: (y.tanh(),) if bug else (y.tanh(), y.sin())))

    assert compiled_against_eager(tmp_path, make).verdict not in PASSES


@pytest.mark.slow
def test_compiled_write_to_a_slice_of_a_buffer(tmp_path):
    """The same code writes a cache's slots, compiled and eager."""

    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.key = nn.Linear(16, 16)
            self.register_buffer("cache", torch.zeros(32, 16))

        def forward(self, x):
            key = self.key(x)
            self.cache[:16] = key.detach()
            return key.tanh()

    assert compiled_against_eager(tmp_path, lambda _: Cached()).verdict in PASSES


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_mean_that_agrees_does_not_excuse_a_missing_sample(record, level):
    model, samples = parallel_inputs.regression(), parallel_inputs.SAMPLES
    dumps = [record(model, lambda x=x: model(x), level=level) for x in (samples[1:], samples)]
    for result in (npu_probe.compare(*dumps), npu_probe.compare(*dumps[::-1])):
        assert not result.passed and "[63, 16]" in str(result), str(result)
