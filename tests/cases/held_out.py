"""Held-out pairs of runs: model-labelled, and written without reading the analysis or running it on them.

The architectures and the bugs are not those of the other sets. The reference is a job as it is, in float32; the target
has the pair's changes. A pair that has been used to tune the analysis is no longer held out.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from tests.cases import jobs
from tests.cases.pairs import Pair, attribute, channels_last, job_with, replaced
from tests.cases.planted import checkpointed, sdpa

TEXT = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 3}
TEXT |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.08}


def tokens(padded=False):
    ids = torch.randint(3, 200, (4, 20))
    mask = torch.arange(20) < torch.tensor([20, 17, 12, 9] if padded else [20] * 4)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def pictures(size=32):
    smooth = functional.interpolate(torch.randn(4, 3, size // 4, size // 4), size, mode="bicubic")
    return smooth + 0.2 * torch.randn_like(smooth)


def built(auto, family, inputs, body, **settings):
    """Gains and biases are moved off 1 and 0, as in a trained model. Dropout is off."""
    config = hf.AutoConfig.for_model(family, **settings)
    config.use_cache, config._experts_implementation = False, "eager"
    model = auto.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return jobs.with_job(model.eval(), inputs, body)


def decoder(family, body, padded=False, **settings):
    return built(hf.AutoModelForCausalLM, family, tokens(padded), body, **TEXT | settings)


def decode(model, inputs, end_step):
    """A prompt, then given tokens one at a time through the cache."""
    cache = hf.DynamicCache(config=model.config)
    with torch.no_grad(), model.job.autocast():
        for ids in inputs["input_ids"].split([16, 1, 1, 1, 1], 1):
            model(input_ids=ids, cache=cache, use_cache=True)


def accumulate(model, inputs, end_step, micro_batch_weight=0.5):
    """Three updates, each from two micro-batches."""
    optimizer = model.job.optimizer(model.parameters())
    for step in range(3):
        for half in range(2):
            batch = {name: value.roll(step, 0).chunk(2)[half] for name, value in inputs.items()}
            with model.job.autocast():
                out = model(**batch)
            ((out if torch.is_tensor(out) else out.loss) * micro_batch_weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step()


def deepseek():
    settings = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 32, "v_head_dim": 16}
    settings |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
    settings |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    model = decoder("deepseek_v3", jobs.backward, **settings)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias.normal_(std=0.1)
    return model


def electra():
    return built(hf.AutoModelForMaskedLM, "electra", tokens(True), jobs.backward, **TEXT, embedding_size=32)


def clip():
    ids = tokens()["input_ids"]
    ids[:, -1] = 199
    tower = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = tower | {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 199}
    settings = {"text_config": text, "vision_config": tower | {"image_size": 32, "patch_size": 8}, "projection_dim": 32}

    def body(model, inputs, end_step):
        jobs.backward(model, inputs | {"return_loss": True}, end_step)

    return built(hf.AutoModel, "clip", {"input_ids": ids, "pixel_values": pictures()}, body, **settings)


def wav2vec2():
    settings = {"conv_dim": (24, 24, 24), "conv_stride": (5, 2, 2), "conv_kernel": (10, 3, 3), "vocab_size": 32}
    settings |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4, "mask_time_prob": 0.0}
    inputs = {"input_values": torch.randn(2, 800)}
    return built(hf.AutoModelForCTC, "wav2vec2", inputs, jobs.forward, **TEXT | settings)


def segformer():
    settings = {"num_encoder_blocks": 2, "depths": [1, 2], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]}
    settings |= {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    settings |= {"decoder_hidden_size": 32, "num_labels": 5, "initializer_range": 0.1}
    inputs = {"pixel_values": pictures(), "labels": torch.randint(5, (4, 32, 32))}
    return built(hf.AutoModelForSemanticSegmentation, "segformer", inputs, jobs.backward, **settings)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.Hardswish())

        self.first, self.down, self.middle = block(3, 16), nn.AvgPool2d(3, 2, padding=1), block(16, 32)
        self.up, self.last = nn.Upsample(scale_factor=2, mode="bilinear"), block(48, 16)
        self.head, self.loss = nn.Conv2d(16, 3, 1), nn.MSELoss()

    def forward(self, noisy, clean):
        skip = self.first(noisy)
        x = self.last(torch.cat([self.up(self.middle(self.down(skip))), skip], 1))
        return self.loss(self.head(x).float(), clean.float())


def unet(body):
    clean = pictures(16)
    model = jobs.with_job(UNet(), {"noisy": clean + 0.5 * torch.randn_like(clean), "clean": clean}, body)
    model.job.optimizer = functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9)
    return model


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(200, 48, padding_idx=0), nn.Parameter(0.3 * torch.randn(20, 48))
        self.core = nn.Transformer(48, 4, 2, 2, 96, dropout=0.0, batch_first=True)
        self.head, self.loss = nn.Linear(48, 200), nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1)

    def forward(self, source, target):
        padding, future = source == 0, torch.ones(19, 19, dtype=torch.bool).triu(1)
        x, y = self.embedding(source) + self.positions, self.embedding(target[:, :-1]) + self.positions[:-1]
        y = self.core(x, y, tgt_mask=future, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        return self.loss(self.head(y).float().flatten(0, 1), target[:, 1:].flatten())


def translator():
    inputs = {"source": tokens(True)["input_ids"], "target": tokens(True)["input_ids"]}
    return jobs.with_job(Translator(), inputs, jobs.backward)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(200, 32), nn.GRU(32, 32, batch_first=True)
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 9)

    def forward(self, ids, tags):
        return functional.cross_entropy(self.head(self.norm(self.rnn(self.embedding(ids))[0])).float().mT, tags)


def tagger():
    ids = tokens()["input_ids"]
    return jobs.with_job(Tagger(), {"ids": ids, "tags": ids % 9}, jobs.train)


GROUPED = {"num_key_value_heads": 2}
JOBS = {
    "held_falcon": lambda: decoder("falcon", jobs.backward, padded=True),
    "held_gptj": lambda: decoder("gptj", jobs.backward, rotary_dim=8),
    "held_olmo": lambda: decoder("olmo2", jobs.backward, **GROUPED),
    "held_olmo_train": lambda: decoder("olmo2", jobs.train, **GROUPED),
    "held_granite": lambda: decoder("granite", jobs.backward, residual_multiplier=0.22, attention_multiplier=0.25),
    "held_stablelm_decode": lambda: decoder("stablelm", decode, use_qkv_bias=True, **GROUPED),
    "held_deepseek": deepseek,
    "held_electra": electra,
    "held_clip": clip,
    "held_wav2vec2": wav2vec2,
    "held_segformer": segformer,
    "held_unet": lambda: unet(jobs.backward),
    "held_unet_train": lambda: unet(accumulate),
    "held_translator": translator,
    "held_tagger": tagger,
}


@dataclass(frozen=True)
class Held(Pair):
    precision: str = "fp32"  # of the target

    @property
    def reference(self):
        return Held(self.job)

    def build(self):
        torch.manual_seed(0)
        model = JOBS[self.job]()
        for change in self.changes:
            change(model)
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[self.precision[-4:]]
        if self.precision.startswith("autocast"):
            model.job.autocast_dtype = dtype
        else:
            cast(model, dtype)
        torch.manual_seed(model.job.seed)
        return model


def cast(model, dtype):
    """As from_pretrained does: RoPE's tables and the router's bias stay in float32."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and "e_score_correction_bias" not in name:
            tensor.data = tensor.data.to(dtype)
    model.job.inputs |= {name: x.to(dtype) for name, x in model.job.inputs.items() if x.is_floating_point()}


def rewritten(function):
    """`function(path)` is the change that makes `function(module, its old forward, ...)` that module's forward."""

    def at(path):
        def change(model):
            module = model.get_submodule(path)
            module.forward = functools.partial(function, module, module.forward)

        return change

    return at


def to_numpy(x):
    return x.detach().float().numpy()


def write(out, values):
    """Fills `out` as a foreign kernel does: no PyTorch operator writes to it."""
    bits = torch.int32 if out.dtype == torch.float32 else torch.int16
    out.detach().view(bits).numpy()[...] = torch.from_numpy(values).to(out.dtype).view(bits).numpy()
    return out


def optimizer(kind, **options):
    return job_with(optimizer=functools.partial(kind, **options))


# Equivalent computations.


def fused_rms_norms(model):
    def forward(norm, x):
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.forward = functools.partial(forward, module)


def fused_gelus(model):
    for block in model.transformer.h:
        block.mlp.act.forward = functools.partial(functional.gelu, approximate="tanh")


def numpy_linears(model):
    def forward(linear, x):
        values = to_numpy(x) @ to_numpy(linear.weight).T + to_numpy(linear.bias)
        return write(x.new_empty(values.shape), values)

    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.forward = functools.partial(forward, module)


# Bugs in the forward pass.


@rewritten
def unbiased_variance(norm, forward, x):
    variance, mean = torch.var_mean(x.float(), -1, keepdim=True)
    return ((x - mean) * (variance + norm.eps).rsqrt() * norm.weight + norm.bias).to(x.dtype)


@rewritten
def statistics_across_batch(norm, forward, x):
    return functional.batch_norm(x, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)


@rewritten
def rotation_reversed(attention, forward, *arguments, position_embeddings, **keywords):
    sin, cos = position_embeddings
    return forward(*arguments, position_embeddings=(-sin, cos), **keywords)


@rewritten
def next_token_visible(attention, forward, *arguments, attention_mask, **keywords):
    mask = torch.cat([attention_mask[:, :, 1:], attention_mask[:, :, -1:]], 2)
    return forward(*arguments, attention_mask=mask, **keywords)


@rewritten
def first_mask_for_all(attention, forward, *arguments, attention_mask, **keywords):
    return forward(*arguments, attention_mask=attention_mask[:1].expand_as(attention_mask), **keywords)


@rewritten
def positions_restart(rotary, forward, x, position_ids):
    return forward(x, position_ids - position_ids[:, :1])


@rewritten
def cache_slot_overwritten(attention, forward, *arguments, cache, **keywords):
    """Each new value lands in the previous token's slot too."""

    class Faulty:
        def update(self, key, *arguments, **keywords):
            keys, values = cache.update(key, *arguments, **keywords)
            if key.shape[2] == 1:
                values[:, :, -2] = values[:, :, -1]
            return keys, values

    return forward(*arguments, cache=Faulty(), **keywords)


@rewritten
def selection_bias_in_weights(gate, forward, x):
    logits, _, experts = forward(x)
    weights = (logits.sigmoid() + gate.e_score_correction_bias).gather(1, experts)
    return logits, weights / weights.sum(-1, keepdim=True) * gate.routed_scaling_factor, experts


@rewritten
def shared_expert_scaled(moe, forward, x):
    _, weights, experts = moe.gate(x)
    routed = moe.experts(x.flatten(0, 1), experts, weights).view_as(x)
    return routed + moe.shared_experts(x) * moe.gate.routed_scaling_factor


@rewritten
def grid_transposed(mixer, forward, x, height, width):
    grid = x.mT.unflatten(2, (width, height)).mT
    return mixer.dwconv(grid).mT.flatten(2).mT


@rewritten
def last_tile_skipped(linear, forward, x):
    """A NumPy kernel sums over whole tiles of 12, and leaves out the other 4 of 112 terms."""
    out, whole = forward(x), x.shape[-1] // 12 * 12
    return write(out, to_numpy(x)[..., :whole] @ to_numpy(linear.weight)[:, :whole].T)


@rewritten
def linear_exponential(activation, forward, x):
    """A NumPy SiLU whose exp is linear between powers of two, and so up to 6% high."""
    values = to_numpy(x)
    whole, fraction = np.divmod(-values * np.float32(np.log2(np.e)), 1)
    return write(forward(x), values / (1 + np.exp2(whole) * (1 + fraction)))


@rewritten
def input_used_as_workspace(block, forward, x):
    """The caller still needs `x` for its residual."""
    out = forward(x)
    write(x, to_numpy(out))
    return out


def six_bit_weight(path):
    def change(model):
        weight = model.get_submodule(path).weight.data
        step = weight.abs().max() / 31
        weight.div_(step).round_().mul_(step)

    return change


def head_left_untied(model):
    model.lm_head.weight = nn.Parameter(0.08 * torch.randn_like(model.lm_head.weight))


# Bugs in the backward pass and the update.


@rewritten
def variance_held_constant(norm, forward, x):
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    return ((x - mean) * (variance.detach() + norm.eps).rsqrt() * norm.weight + norm.bias).to(x.dtype)


class SiluWithoutProductRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return functional.silu(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


class LookupWithoutAtomics(torch.autograd.Function):
    """Of the gradients for a repeated token, only the last is kept."""

    @staticmethod
    def forward(ctx, ids, weight):
        ctx.save_for_backward(ids, weight)
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx, grad):
        ids, weight = ctx.saved_tensors
        rows = np.zeros(weight.shape, np.float32)
        rows[ids.numpy()] += to_numpy(grad)
        return None, write(torch.empty_like(weight), rows)


@rewritten
def lost_updates(embedding, forward, ids):
    return LookupWithoutAtomics.apply(ids, embedding.weight)


class LinearMissingLastRow(torch.autograd.Function):
    """The weight's gradient leaves out the last token of the batch."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        return grad @ weight, rows[:-1].T @ x.flatten(0, -2)[:-1], rows.sum(0)


@rewritten
def short_weight_gradient(linear, forward, x):
    return LinearMissingLastRow.apply(x, linear.weight, linear.bias)


class AdamWCountingFromTwo(torch.optim.AdamW):
    """Its bias correction is one step ahead."""

    def __init__(self, parameters, **options):
        super().__init__(parameters, **options)
        for parameter in self.param_groups[0]["params"]:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.state[parameter] = {"step": torch.tensor(1.0), **moments}


def healthy(job, precision, *changes):
    return Held(f"held_{job}", changes, precision=precision)


def bug(job, precision, module, change, phase="forward"):
    return Held(f"held_{job}", (change,), (module,), None, phase, precision)


def bug_at(job, precision, module, change_at, phase="forward"):
    return bug(job, precision, module, change_at(module), phase)


def having(**values):
    return functools.partial(attribute, **values)


def running(function):
    return functools.partial(replaced, function=function)


HEALTHY = {
    "olmo_fused_norms_sdpa": healthy("olmo", "fp32", fused_rms_norms, sdpa),
    "olmo_train_foreach": healthy("olmo_train", "fp32", optimizer(torch.optim.AdamW, lr=1e-3, foreach=True)),
    "wav2vec2_numpy_linears": healthy("wav2vec2", "fp32", numpy_linears),
    "unet_train_channels_last": healthy("unet_train", "fp32", channels_last),
    "clip_sdpa_checkpointed": healthy("clip", "fp32", sdpa, checkpointed),
    "gptj_fused_gelu": healthy("gptj", "bf16", fused_gelus),
    "deepseek": healthy("deepseek", "bf16"),
    "stablelm_decode_sdpa": healthy("stablelm_decode", "bf16", sdpa),
    "segformer": healthy("segformer", "bf16"),
    "tagger_train": healthy("tagger", "bf16"),
    "falcon": healthy("falcon", "fp16"),
    "electra_sdpa": healthy("electra", "fp16", sdpa),
    "translator": healthy("translator", "autocast_bf16"),
    "granite_checkpointed": healthy("granite", "autocast_fp16", checkpointed),
}

LAYER, BLOCK, ELECTRA = "model.layers.1", "transformer.h.1", "electra.encoder.layer"
SPEECH, VISION = "wav2vec2.encoder", "vision_model.encoder.layers.0"
BUGS = {
    "clip_unbiased_variance": bug_at("clip", "fp32", f"{VISION}.layer_norm2", unbiased_variance),
    "deepseek_bias_in_weights": bug_at("deepseek", "fp32", f"{LAYER}.mlp.gate", selection_bias_in_weights),
    "wav2vec2_batch_statistics": bug_at(
        "wav2vec2", "fp32", "wav2vec2.feature_extractor.conv_layers.0.layer_norm", statistics_across_batch
    ),
    "wav2vec2_input_overwritten": bug_at(
        "wav2vec2", "fp32", f"{SPEECH}.layers.1.feed_forward", input_used_as_workspace
    ),
    "translator_norm_first": bug_at("translator", "fp32", "core.decoder.layers.1", having(norm_first=True)),
    "falcon_untied_head": bug("falcon", "fp32", "lm_head", head_left_untied),
    "tagger_lost_updates": bug_at("tagger", "fp32", "embedding", lost_updates, "backward"),
    "olmo_train_step_count": bug("olmo_train", "fp32", "", optimizer(AdamWCountingFromTwo, lr=1e-3), "optimizer"),
    # The fault lies in the loop, at the start of the backward pass: no module holds it.
    "unet_train_summed_micro_batches": bug(
        "unet_train", "fp32", "", job_with(body=functools.partial(accumulate, micro_batch_weight=1.0)), "backward"
    ),
    "gptj_rotation_reversed": bug_at("gptj", "bf16", f"{BLOCK}.attn", rotation_reversed),
    "granite_residual_multiplier": bug_at("granite", "bf16", LAYER, having(residual_multiplier=0.25)),
    "stablelm_positions_restart": bug_at("stablelm_decode", "bf16", "model.rotary_emb", positions_restart),
    "deepseek_shared_expert_scaled": bug_at("deepseek", "bf16", "model.layers.2.mlp", shared_expert_scaled),
    "olmo_last_tile_skipped": bug_at("olmo", "bf16", f"{LAYER}.mlp.down_proj", last_tile_skipped),
    "segformer_grid_transposed": bug_at("segformer", "bf16", "segformer.stages.1.blocks.0.mlp.dwconv", grid_transposed),
    "unet_aligned_corners": bug_at("unet", "bf16", "up", having(align_corners=True)),
    "electra_six_bit_weight": bug_at("electra", "bf16", f"{ELECTRA}.2.intermediate.dense", six_bit_weight),
    "gptj_variance_held_constant": bug_at("gptj", "bf16", f"{BLOCK}.ln_1", variance_held_constant, "backward"),
    "falcon_next_token_visible": bug_at("falcon", "fp16", f"{BLOCK}.self_attention", next_token_visible),
    "stablelm_cache_slot": bug_at("stablelm_decode", "fp16", f"{LAYER}.self_attn", cache_slot_overwritten),
    "granite_linear_exponential": bug_at("granite", "fp16", f"{LAYER}.mlp.act_fn", linear_exponential),
    "wav2vec2_trimmed_left": bug_at(
        "wav2vec2", "fp16", f"{SPEECH}.pos_conv_embed.padding", running(lambda x: x[:, :, 1:])
    ),
    "clip_short_weight_gradient": bug_at("clip", "fp16", f"{VISION}.mlp.fc1", short_weight_gradient, "backward"),
    "electra_first_mask_for_all": bug_at("electra", "autocast_bf16", f"{ELECTRA}.1.attention.self", first_mask_for_all),
    "olmo_silu_gradient": bug_at(
        "olmo", "autocast_bf16", f"{LAYER}.mlp.act_fn", running(SiluWithoutProductRule.apply), "backward"
    ),
    "unet_train_nesterov": bug(
        "unet_train", "autocast_bf16", "", optimizer(torch.optim.SGD, lr=0.02, momentum=0.9, nesterov=True), "optimizer"
    ),
}

HELD_OUT = {f"held_{name}_{pair.precision}": pair for name, pair in (HEALTHY | BUGS).items()}
