"""Public bug reports as pairs of runs, on tiny random models.

The reproductions and their labels are model-written, from the linked threads. `NAME` has the bug, and `NAME_healthy` is
the same pair of runs with the bug taken out.
"""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from tests.cases import jobs
from tests.cases.pairs import Pair

BF16 = torch.bfloat16


@dataclass(frozen=True)
class Reported(Pair):
    """A pair whose runs both come from `prepare(target, bug)`, which returns a model and a function that runs it."""

    prepare: Callable | None = None
    is_target: bool = True

    @property
    def reference(self):
        return replace(self, culprits=(), is_target=False)

    def build(self):
        torch.manual_seed(0)
        model, run = self.prepare(self.is_target, bool(self.culprits))
        return jobs.with_job(model, {}, lambda model, inputs, end_step: run())


FIELD = {}


def pair(name, culprit, phase="forward", **options):
    def register(prepare):
        healthy = Reported(name, prepare=functools.partial(prepare, **options))
        FIELD.update({name: replace(healthy, culprits=(culprit,), phase=phase), f"{name}_healthy": healthy})
        return prepare

    return register


def decoder(family="Llama", dtype=BF16, **changes):
    """Cast as from_pretrained does: parameters only. The weights are large enough for attention to matter."""
    settings = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "head_dim": 16}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False, "initializer_range": 0.1}
    settings |= {"pad_token_id": None, "attn_implementation": "sdpa"} | changes
    model = getattr(hf, f"{family}ForCausalLM")(getattr(hf, f"{family}Config")(**settings))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
        parameter.data = parameter.data.to(BF16).to(dtype)
    return model.eval()


def tokens(*shape):
    return torch.randint(3, 256, shape, generator=torch.Generator().manual_seed(1))


def infer(model, ids, **keywords):
    return model, torch.no_grad()(lambda: model(input_ids=ids, **keywords).logits)


# https://github.com/huggingface/optimum-habana/pull/746
# Casting the whole model rounds RoPE's frequencies.
@pair("rope_buffer_bf16", "model.rotary_emb", reference=BF16)
@pair("rope_buffer_bf16_vs_fp32", "model.rotary_emb", reference=torch.float32)
def rope_buffer_bf16(target, bug, reference):
    model = decoder(dtype=BF16 if target else reference, num_hidden_layers=2, head_dim=64, num_attention_heads=2)
    if bug:
        model.to(BF16)
    ids = tokens(1, 256)  # every 32nd position of a context of 8,192
    return infer(model, ids, position_ids=32 * torch.arange(256)[None], attention_mask=torch.ones_like(ids))


# https://github.com/allenai/OLMo-core/pull/828
# Recomputation draws new dropout masks. Checkpointing on against off.
# Recomputation has the phase `forward` (docs/reference/dumps.md).
@pair("recompute_new_dropout", "model.layers.2.mlp.down_proj.1", reentrant=False)
@pair("recompute_new_dropout_reentrant", "model.layers.2.mlp.down_proj.1", reentrant=True)
def recompute_new_dropout(target, bug, reentrant):
    model, ids = decoder().train(), tokens(2, 24)
    for layer in model.model.layers:
        layer.mlp.down_proj = nn.Sequential(layer.mlp.down_proj, nn.Dropout(0.1))
    if target:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant, "preserve_rng_state": not bug})

    def run():
        torch.manual_seed(2)
        model(input_ids=ids, labels=ids).loss.backward()

    return model, run


# https://github.com/sgl-project/sglang/pull/28418
# An fp8 scale is rounded up to a power of two after it was used.
@pair("fp8_scale_rounded_late", "model.layers.1.self_attn.o_proj", quantised_reference=True)
@pair("fp8_scale_rounded_late_vs_bf16", "model.layers.1.self_attn.o_proj", quantised_reference=False)
def fp8_scale_rounded_late(target, bug, quantised_reference):
    model = decoder()

    def forward(linear, power_of_two, late, x):
        exact = x.float().abs().amax(-1, keepdim=True) / 448
        scale = exact.log2().ceil().exp2() if power_of_two else exact
        codes = (x.float() / (exact if late else scale)).to(torch.float8_e4m3fn)
        return functional.linear((codes.float() * scale).to(x.dtype), linear.weight)

    if target or quantised_reference:  # every projection is fp8; one of them takes the new kernel
        for name, linear in model.model.named_modules():
            if isinstance(linear, nn.Linear):
                new = target and name == "layers.1.self_attn.o_proj"
                linear.forward = functools.partial(forward, linear, new, new and bug)
    return infer(model, tokens(2, 24))


# https://github.com/Lightning-AI/pytorch-lightning/issues/9599
# Clipping before unscaling. fp16 against fp32.
# The fault lies in the loop, between backward and the update: no module holds it.
@pair("clip_before_unscale", "", "optimizer")
def clip_before_unscale(target, bug):
    model, ids = decoder(dtype=torch.float32, num_hidden_layers=2).train(), tokens(2, 24)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", 4096, enabled=target)

    def run():
        with torch.autocast("cpu", torch.float16, enabled=target):
            loss = model(input_ids=ids, labels=ids).loss
        scaler.scale(loss).backward()
        if not bug:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return model, run


# https://github.com/KempnerInstitute/KempnerForge/pull/115
# A resumed run has lost Adam's moments.
@pair("resume_loses_moments", "", "optimizer")
def resume_loses_moments(target, bug):
    model, batches = decoder(dtype=torch.float32, num_hidden_layers=2).train(), tokens(9, 2, 24)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(ids):
        with torch.autocast("cpu", BF16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for ids in batches[:8]:
        step(ids)
    if target:
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), torch.optim.AdamW(model.parameters(), 1e-4)
        if not bug:
            optimizer.load_state_dict(saved)
    return model, lambda: step(batches[8])


# https://github.com/modelscope/DiffSynth-Studio/pull/1025
# The timestep is cast to bf16 before its sinusoids.
class Sinusoids(nn.Module):
    def forward(self, t):
        angles = t.float()[:, None] * torch.exp(torch.arange(64) * (-math.log(1e4) / 64))
        return torch.cat([angles.cos(), angles.sin()], -1)


class Denoiser(nn.Module):
    def __init__(self, early_cast):
        super().__init__()
        self.cast = (lambda t, x: t.to(x.dtype)) if early_cast else (lambda t, x: t)
        self.sinusoids, self.norm = Sinusoids(), nn.LayerNorm(64, elementwise_affine=False)
        self.time = nn.Sequential(nn.Linear(128, 64), nn.SiLU(), nn.Linear(64, 128))
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x, t):
        shift, gain = self.time(self.sinusoids(self.cast(t, x)).to(x.dtype))[:, None].chunk(2, -1)
        return self.mlp(self.norm(x) * (1 + gain) + shift)


@pair("timestep_bf16", "", reference=BF16)
@pair("timestep_bf16_vs_fp32", "", reference=torch.float32)
def timestep_bf16(target, bug, reference):
    dtype = BF16 if target else reference
    model, x, t = Denoiser(bug).to(BF16).to(dtype), torch.randn(2, 16, 64).to(dtype), torch.tensor([998.39, 750.0])
    return model, torch.no_grad()(lambda: model(x, t))


# https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4661
# Gemma runs the exact GELU, not the tanh form.
@pair("gelu_exact_for_tanh", "model.layers.0.mlp.act_fn", dtype=BF16)
@pair("gelu_exact_for_tanh_fp32", "model.layers.0.mlp.act_fn", dtype=torch.float32)
def gelu_exact_for_tanh(target, bug, dtype):
    model = decoder("Gemma", dtype, attn_implementation="sdpa" if target else "eager")
    for layer in model.model.layers if bug else ():
        layer.mlp.act_fn = hf.activations.ACT2FN["gelu"].eval()
    return infer(model, tokens(2, 24))


# https://github.com/vllm-project/vllm/pull/936
# Unused slots of a cache block hold NaN, and 0 * NaN spreads it.
# The reference's unused slots hold other leftovers, as memory from `empty` does.
class CachedAttention(nn.Module):
    def __init__(self, leftovers, guarded):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.attend = self.guarded if guarded else torch.matmul
        self.cache, self.used = leftovers, 0

    def guarded(self, weights, values):
        return weights @ values.masked_fill(torch.arange(16)[:, None] >= self.used, 0)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        start, self.used = self.used, self.used + len(x)
        self.cache[0, start : self.used], self.cache[1, start : self.used] = k, v
        unseen = torch.arange(16) > torch.arange(start, self.used)[:, None]
        weights = (q @ self.cache[0].T / 32**0.5).masked_fill(unseen, -math.inf).softmax(-1)
        return x + self.out(self.attend(weights, self.cache[1]))


@pair("kv_stale_nan", "1")
def kv_stale_nan(target, bug):
    blocks = torch.randn(2, 2, 16, 32, generator=torch.Generator().manual_seed(5 + target)).to(BF16)
    if target:
        blocks[1, 1, 14, 3] = math.nan
    model = nn.Sequential(*(CachedAttention(block.clone(), guarded=not bug) for block in blocks)).to(BF16)
    x = torch.randn(8, 32).to(BF16)
    return model, torch.no_grad()(lambda: torch.cat([model(part) for part in x.split([6, 1, 1])]))
