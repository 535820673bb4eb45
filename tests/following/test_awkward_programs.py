"""Faults that following must not hide, programs that it must not change, and models that one call must take."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

import npu_probe
from tests.following.support import BF16, ids, llama, modules

LEVELS = ["L0", "mix"]


class Code(nn.Module):
    """A module with these members, whose forward is `code(module, *args)`."""

    def __init__(self, code, **members):
        super().__init__()
        self.code = code
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.code(self, *args)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))


def data(*shape, seed=1):
    return torch.randn(shape or (8, 32), generator=torch.Generator().manual_seed(seed))


def dtype(is_target):
    return BF16 if is_target else torch.float32


@pytest.mark.parametrize("level", LEVELS)
def test_another_second_batch_from_a_data_loader_is_a_finding(level, follow):
    """An evaluation reads two data loaders, and the target's second one holds other tokens."""

    def run(is_target, capture):
        model, sets = llama(False, 1).eval(), (ids(0), ids(2 if is_target else 1))
        with capture(model), torch.no_grad():
            for tokens in sets:
                for batch in torch.utils.data.DataLoader(tokens, 2):
                    model(batch)

    assert follow(run, level).verdict == "diverged"


@pytest.mark.parametrize("level", LEVELS)
def test_another_second_prompt_after_sampling_is_a_finding(level, follow):
    """Both runs sample from two prompts, and the target's second prompt is another."""

    def run(is_target, capture):
        model, prompts = llama(False, 1, use_cache=True).eval(), (ids(0, 4), ids(2 if is_target else 1, 4))
        with capture(model):
            for prompt in prompts:
                model.generate(prompt, max_new_tokens=2, do_sample=True)

    assert follow(run, level).verdict == "diverged"


@pytest.mark.parametrize(
    "draw",
    [
        lambda is_target: torch.empty(8, 32).normal_(0, 1.2 if is_target else 1),
        lambda is_target: torch.randint(0, 9 if is_target else 10, (8, 32)),
        lambda is_target: torch.bernoulli(torch.full((8, 1), 0.9 if is_target else 0.5)),
    ],
    ids=["deviation", "bound", "probability"],
)
def test_a_draw_with_other_arguments_in_a_module_is_a_finding(draw, follow):
    """With equal seeds, a module of the target draws from another distribution."""

    def run(is_target, capture):
        model = Code(lambda own, x: own.inner(x) + draw(is_target), inner=mlp())
        with capture(model):
            model(data()).square().sum().backward()

    assert follow(run, "mix").verdict == "diverged"


@pytest.mark.parametrize(
    "draw",
    [
        lambda is_target: (torch.rand if is_target else torch.randn)(8, 32),
        lambda is_target: torch.normal(0, 3.0 if is_target else 1.0, (8, 32)),
    ],
    ids=["operator", "deviation"],
)
def test_noise_of_another_distribution_outside_the_model_is_a_finding(draw, follow):
    """With equal seeds, the target's script adds noise of another distribution to the input."""

    def run(is_target, capture):
        model, x = mlp(), data()
        with capture(model):
            model(x + draw(is_target)).sum().backward()

    assert follow(run, "mix").verdict == "diverged"


@pytest.mark.parametrize(("rows", "factor"), [(32000, 1.3), (150000, 0.0)])
def test_one_wrong_row_of_a_large_embedding_is_a_finding(rows, factor, follow):
    """One token's embedding is wrong in the bfloat16 target, and the batch has that token."""

    def run(is_target, capture):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(rows, 16), nn.Linear(16, 16)).to(dtype(is_target))
        model[0].weight.data[-1] *= factor if is_target else 1
        with capture(model), torch.no_grad():
            model(torch.tensor([rows - 1, 1, 2, 3]))

    assert modules(follow(run)) == ["0"]


def test_an_average_that_never_moves_is_no_pass(follow):
    """The reference's weights are a moving average, with no optimizer, and the target's stay where they are."""

    def run(is_target, capture):
        model, student = mlp().to(BF16).to(dtype(is_target)), mlp(1)
        with capture(model) as probe, torch.no_grad():
            for step in range(40):
                model(data(16, 32, seed=step).to(dtype(is_target)))
                if not is_target:
                    for own, other in zip(model.parameters(), student.parameters(), strict=True):
                        own.lerp_(other, 0.002)
                probe.step()

    assert not follow(run).passed


def test_inputs_keep_their_strides():
    """A kernel takes its input to be contiguous, and is given a slice of a wider tensor."""

    def kernel(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    x = data(8, 64)[:, :32]
    assert not torch.equal(kernel(x), x * 2)
    assert npu_probe.compare(kernel, lambda x: x * 2, inputs=(x,)).verdict == "diverged"


@pytest.mark.parametrize("level", LEVELS)
def test_a_gradient_penalty(level, follow):
    """Two equal float32 runs differentiate the gradient of the input, and get equal gradients."""
    gradients = []

    def run(_, capture):
        model, x = mlp(), data().requires_grad_()
        with capture(model):
            y = model(x)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            (y.mean() + slope.square().sum()).backward()
        gradients.append(model[0].weight.grad)

    result = follow(run, level)
    torch.testing.assert_close(*gradients)
    assert result.passed, str(result)


def test_a_module_that_differentiates_one_input_by_another(follow):
    """A child is given an energy and the positions that it came from, and gives the forces."""

    def run(is_target, capture):
        forces = Code(lambda _, y, x: torch.autograd.grad(y.sum(), x, create_graph=True)[0])
        model = Code(lambda own, x: own.forces(own.energy(x), x), energy=mlp(), forces=forces).to(dtype(is_target))
        with capture(model):
            model(data().to(dtype(is_target)).requires_grad_()).square().sum().backward()

    assert follow(run).passed


def test_a_write_through_a_view_that_a_module_returned(follow):
    """The parent zeroes a part of its activation through the view that nn.Flatten gives."""

    def code(own, x):
        hidden = own.first(x) * 1.1
        own.flat(hidden)[:, :16].zero_()
        return own.last(hidden)

    def run(is_target, capture):
        model = Code(code, first=mlp(), flat=nn.Flatten(), last=mlp(1)).to(dtype(is_target))
        with capture(model), torch.no_grad():
            model(data(8, 2, 32).to(dtype(is_target)))

    assert follow(run).passed


def test_a_write_to_a_buffer_that_a_module_returned(follow):
    """A memory module returns its buffer, and the caller adds to it in place."""
    states = []

    def code(own, x):
        own.memory().add_(own.first(x))
        return own.last(own.memory())

    def run(is_target, capture):
        memory = Code(lambda own: own.state)
        memory.register_buffer("state", data(seed=2))
        model = Code(code, first=mlp(), memory=memory, last=mlp(1)).to(dtype(is_target))
        with capture(model), torch.no_grad():
            model(data().to(dtype(is_target)))
        states.append(memory.state.float())

    result = follow(run)
    torch.testing.assert_close(*states, atol=0.05, rtol=0.02)
    assert result.passed, str(result)


def test_a_result_keeps_its_attributes(follow):
    """A module sets an attribute on the tensor that it returns, and its parent reads it."""

    def tagged(own, x):
        y = own.inner(x)
        y.length = 3
        return y

    def run(is_target, capture):
        model = Code(lambda own, x: (y := own.child(x))[: y.length], child=Code(tagged, inner=mlp()))
        with capture(model.to(dtype(is_target))):
            model(data().to(dtype(is_target))).sum().backward()

    assert follow(run).passed


def test_a_batch_that_the_model_returns_keeps_the_users_tensors(follow):
    """The model adds its result to the user's dict and returns that dict."""

    def code(own, batch):
        batch["y"] = own.inner(batch["x"])
        return batch

    def run(is_target, capture):
        model, x = Code(code, inner=mlp()).to(dtype(is_target)), data().to(dtype(is_target))
        batch = {"x": x}
        with capture(model), torch.no_grad():
            model(batch)
        assert torch.equal(batch["x"], x)

    assert follow(run).passed


@pytest.mark.parametrize("level", LEVELS)
def test_a_loss_on_hidden_states(level, follow):
    """A healthy Llama is trained with an extra loss on one of its `hidden_states`, as in distillation."""

    def run(is_target, capture):
        model = llama(is_target, 2)
        with capture(model):
            output = model(ids(), labels=ids(), output_hidden_states=True)
            (output.loss + output.hidden_states[1].float().square().mean()).backward()

    assert follow(run, level).passed


def test_a_loss_on_features_from_a_forward_hook(follow):
    """Two equal float32 runs add a loss on an activation that a forward hook has kept."""

    def run(_, capture):
        model, kept = mlp(), []
        model[1].register_forward_hook(lambda module, args, output: kept.append(output))
        with capture(model):
            (model(data()).sum() + kept[0].square().sum()).backward()

    assert follow(run).passed


def test_a_loss_on_a_result_that_the_module_keeps(follow):
    """A module keeps its result as an attribute, and the parent's loss reads it there too."""

    def keeps(own, x):
        own.kept = own.inner(x) * 2
        return own.kept

    def code(own, x):
        return own.last(own.first(x)).sum() + own.first.kept.square().sum()

    def run(is_target, capture):
        model = Code(code, first=Code(keeps, inner=mlp()), last=mlp(1)).to(dtype(is_target))
        with capture(model):
            model(data().to(dtype(is_target))).backward()

    assert follow(run).passed


def test_backward_passes_through_different_results_of_one_call(follow):
    """A module has two results. Backward runs from the first, then from the second, then from both."""

    def run(is_target, capture):
        both = Code(lambda _, x, y: (x.tanh(), y.tanh()))
        model = Code(lambda own, x: own.both(own.a(x), own.b(x)), a=mlp(), b=mlp(1), both=both).to(dtype(is_target))
        with capture(model):
            a, b = model(data().to(dtype(is_target)))
            for loss in (a.square().sum(), b.square().sum(), (a * b).sum()):
                loss.backward(retain_graph=True)

    assert follow(run).passed


def test_a_cache_among_the_inputs_is_copied():
    """One decoding step is compared, with a filled cache among the `inputs`."""
    model = llama(False, 1, use_cache=True).eval()
    with torch.no_grad():
        cache = model(ids()).past_key_values
        result = npu_probe.compare(model, inputs={"input_ids": ids(1, 1), "past_key_values": cache})
    assert cache.get_seq_length() == 16
    assert result.passed, str(result)


def test_a_run_that_writes_to_its_input():
    """The model starts with an activation in place, and `run` gives it the user's tensor."""
    model, x = nn.Sequential(nn.LeakyReLU(0.1, inplace=True), mlp()), data()
    assert npu_probe.compare(model, run=lambda m: m(x).sum().backward()).passed


def test_the_random_states_of_python_and_numpy_are_shared_and_restored():
    """The model draws with `random` and NumPy, as layer drop and SpecAugment do."""
    model = Code(lambda own, x: own.inner(x) * (random.random() + np.random.rand()), inner=mlp())
    before = random.getstate()
    result = npu_probe.compare(model, inputs=(data(),))
    assert random.getstate() == before
    assert result.passed, str(result)


def test_bound_methods_leave_their_models_gradients():
    """A method of each model is compared."""
    target, reference = mlp(), mlp()
    npu_probe.compare(target.forward, reference.forward, inputs=(data(),))
    assert target[0].weight.grad is None


def test_a_buffer_that_the_run_resizes_is_restored():
    """A quantisation observer resizes its buffers in its first call."""
    model = nn.Sequential(nn.Linear(32, 32), torch.ao.quantization.PerChannelMinMaxObserver(1))
    assert npu_probe.compare(model, copy.deepcopy(model), inputs=(data(),)).passed
    assert model[1].min_val.numel() == 0


def test_an_expanded_buffer_is_restored():
    """The model has a buffer that is expanded along the batch."""
    model = mlp()
    model.register_buffer("positions", torch.arange(32).expand(8, 32))
    assert npu_probe.compare(model, inputs=(data(),)).passed


def test_an_encoder_decoder_generates_against_its_float32_copy():
    """A bfloat16 Whisper generates, which calls its encoder and not the model with the features."""
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(
        vocab_size=64, d_model=32, num_mel_bins=8, max_source_positions=8, begin_suppress_tokens=None, **sizes, **tokens
    )
    model, features = hf.WhisperForConditionalGeneration(config).eval().to(BF16), data(1, 8, 16).to(BF16)
    assert npu_probe.compare(model, run=lambda m: m.generate(features, max_new_tokens=3)).passed


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_the_float32_copy_of_a_normalised_weight(norm):
    """A model that has run once holds a computed weight as a plain attribute."""
    model = norm(nn.Linear(32, 32))
    model(data())
    assert npu_probe.compare(model, inputs=(data(),)).passed


def test_the_float32_copy_of_a_tensor_that_is_a_plain_attribute():
    """A bfloat16 model holds a table that is neither a parameter nor a buffer."""
    model = Code(lambda own, x: own.inner(x) @ own.table, inner=mlp().to(BF16), table=data(32, 32).to(BF16))
    assert npu_probe.compare(model, inputs=(data().to(BF16),)).passed


def test_a_reference_that_is_narrower_than_the_target():
    """The float32 model is given first, and its bfloat16 copy second."""
    assert npu_probe.compare(mlp(), mlp().to(BF16), inputs=(data(),)).passed
