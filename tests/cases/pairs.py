"""Model-labelled pairs of runs. The reference is a job as it is, in float32; the target has the pair's changes."""

import functools
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

import npu_probe
from tests.cases import jobs, planted
from tests.cases.planted import HalvedGradient, after, bf16, checkpointed, copy_ignoring_strides, fp16, sdpa


@dataclass(frozen=True)
class Pair:
    job: str
    changes: tuple = ()
    culprits: tuple[str, ...] = ()  # the modules with a bug, in the order of the run
    cause: str | None = None  # of the first, at mix
    phase: str = "forward"

    @property
    def reference(self):
        return Pair(self.job)

    def build(self):
        torch.manual_seed(0)
        model = jobs.JOBS[self.job]()
        for change in self.changes:
            change(model)
        dtype, inputs = next(model.parameters()).dtype, model.job.inputs
        inputs |= {name: value.to(dtype) for name, value in inputs.items() if value.is_floating_point()}
        torch.manual_seed(model.job.seed)
        return model

    def record(self, folder, **options):
        model = self.build()
        with npu_probe.capture(model, folder, **options) as probe:
            jobs.run(model, probe.step)
        return folder

    def is_first(self, module, phase):
        return _is_within(module, self.culprits[0]) and phase == self.phase

    def is_answered(self, result):
        """A healthy pair passes. Any other has its bug first in the list."""
        if not self.culprits:
            return result.verdict in ("identical", "rounding")
        return bool(result.culprits) and self.is_first(result.culprits[0].module, result.culprits[0].phase)

    def is_answered_exactly(self, result):
        """Each bug is listed, and nothing else is."""
        found = [[_is_within(c.module, module) for module in self.culprits] for c in result.culprits]
        return self.is_answered(result) and all(map(any, found)) and all(map(any, zip(*found, strict=True)))


def _is_within(module, outer):
    return module == outer or module.startswith(f"{outer}.")


def healthy(job, *changes):
    return Pair(job, changes)


def bug(job, module, cause, *changes, phase="forward"):
    return Pair(job, changes, (module,), cause, phase)


def job_with(**fields):
    return lambda model: vars(model.job).update(fields)


def attribute(path, **values):
    return lambda model: vars(model.get_submodule(path)).update(values)


def replaced(path, function):
    return attribute(path, forward=function)


def edited(name, edit):
    """Changes a parameter or buffer in place."""
    return lambda model: edit(model.state_dict()[name])


def adamw(**options):
    return job_with(optimizer=functools.partial(torch.optim.AdamW, **{"lr": 1e-3, **options}))


def sgd(**options):
    return job_with(optimizer=functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, **options))


def channels_last(model):
    model.to(memory_format=torch.channels_last)


def other_token(model):
    model.job.inputs["input_ids"] = model.job.inputs["input_ids"].index_fill(1, torch.tensor([3]), 7)


def gradient(function):
    """The identity, with `function` applied to its gradient."""

    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: function(grad))

    return Faulty.apply


def strides_ignored(y):
    return copy_ignoring_strides(y.mT.contiguous().mT)


def unnormalised_router(model):
    gate = model.model.layers[0].mlp.gate

    def forward(x):
        logits = functional.linear(x.reshape(-1, x.shape[-1]), gate.weight)
        return logits, *logits.float().softmax(-1).topk(gate.top_k, -1)

    gate.forward = forward


def layer_norm_for_rms(path):
    def change(model):
        norm = model.get_submodule(path)
        norm.forward = lambda x: norm.weight * functional.layer_norm(x, x.shape[-1:], eps=norm.variance_epsilon)

    return change


autocast = job_with(autocast_dtype=torch.bfloat16)
LAYER, BERT, MINILM = "model.layers.1", "bert.encoder.layer.1", "encoder.layer.3"
GPT, SMOL, RESNET = "transformer.h.3", "model.layers.17", "resnet.encoder.stages.2.layers.1.layer.1"
T5, VIT, GPT_SMALL = "decoder.block.2.layer", "vit.layers.1", "transformer.h.1"
GELU = f"{BERT}.intermediate.intermediate_act_fn"

PLANTED = {
    f"planted_{name}": Pair("planted", case.changes, (case.culprit,) if case.culprit else (), None, case.phase)
    for name, case in planted.CASES.items()
}

GROWN = {
    "llama_left_padded_bf16": healthy("llama_left", bf16),
    "llama_left_padded_fp16_checkpointed": healthy("llama_left", fp16, checkpointed),
    "llama_left_padded_sdpa": healthy("llama_left", sdpa),
    "llama_generate_sdpa": healthy("llama_generate", sdpa),
    "llama_generate_fp16": healthy("llama_generate", fp16),
    "llama_train_bf16": healthy("llama_train", bf16),
    "llama_train_sdpa_fused_adam": healthy("llama_train", sdpa, adamw(fused=True)),
    "moe_bf16": healthy("moe", bf16),
    "moe_sdpa": healthy("moe", sdpa),
    "bert_sdpa_bf16": healthy("bert", sdpa, bf16),
    "bert_train_autocast": healthy("bert_train", autocast),
    "bert_train_sdpa": healthy("bert_train", sdpa),
    "conv_bf16": healthy("conv", bf16),
    "conv_autocast": healthy("conv", autocast),
    "conv_train_channels_last": healthy("conv_train", channels_last),
    "distilgpt2_bf16": healthy("distilgpt2", bf16),
    "distilgpt2_sdpa": healthy("distilgpt2", sdpa),
    "smollm_bf16": healthy("smollm", bf16),
    "smollm_fp16": healthy("smollm", fp16),
    "minilm_sdpa_bf16": healthy("minilm", sdpa, bf16),
    "resnet50_bf16_channels_last": healthy("resnet50", bf16, channels_last),
    "t5_bf16": healthy("t5", bf16),
    "t5_autocast": healthy("t5", autocast),
    "vit_sdpa_fp16": healthy("vit", sdpa, fp16),
    "vit_checkpointed_bf16": healthy("vit", checkpointed, bf16),
    "lstm_train_bf16": healthy("lstm_train", bf16),
    "gpt2_train_sdpa": healthy("gpt2_train", sdpa),
    "moe_train_autocast": healthy("moe_train", autocast),
    "llama_other_token_bf16": bug("llama_left", "", "input", other_token, bf16),
    "llama_attention_scale_bf16": bug(
        "llama_left", f"{LAYER}.self_attn", "argument", attribute(f"{LAYER}.self_attn", scaling=0.2), bf16
    ),
    "llama_layer_norm_for_rms_bf16": bug(
        "llama_left", f"{LAYER}.input_layernorm", "operators", layer_norm_for_rms(f"{LAYER}.input_layernorm"), bf16
    ),
    "llama_generate_gelu": bug(
        "llama_generate", f"{LAYER}.mlp.act_fn", "operators", replaced(f"{LAYER}.mlp.act_fn", functional.gelu)
    ),
    "llama_generate_shifted_logits": bug(
        "llama_generate", "lm_head", None, after("lm_head", lambda y: y.roll(1, -1)), fp16
    ),
    "llama_flipped_argmax_bf16": bug("llama_undecided", "", "flip", bf16),
    "llama_train_learning_rate": bug("llama_train", "", "argument", adamw(lr=2e-3), phase="optimizer"),
    "llama_train_adam_eps_autocast": bug("llama_train", "", "argument", adamw(eps=1e-3), autocast, phase="optimizer"),
    "moe_unnormalised_router_bf16": bug("moe", "model.layers.0.mlp.gate", None, unnormalised_router, bf16),
    "moe_swapped_experts": bug(
        "moe", f"{LAYER}.mlp.experts", "weight", edited(f"{LAYER}.mlp.experts.down_proj", lambda w: w.copy_(w.flip(0)))
    ),
    "moe_late_factor_bf16": bug("moe", "model.norm", "scale", after("model.norm", lambda y: y * 2), bf16),
    "bert_downcast": bug(
        "bert", f"{BERT}.output.dense", "precision", after(f"{BERT}.output.dense", lambda y: y.half().float())
    ),
    "bert_tanh_gelu": bug(
        "bert", GELU, "argument", replaced(GELU, functools.partial(functional.gelu, approximate="tanh"))
    ),
    "bert_relu_for_gelu_bf16": bug("bert", GELU, "operators", replaced(GELU, functional.relu), bf16),
    "bert_other_seed": bug("bert_dropout", "bert.embeddings.dropout", "random", job_with(seed=2)),
    "bert_strides_ignored_bf16": bug("bert", GELU, "noncontiguous", after(GELU, strides_ignored), bf16),
    "bert_gradient_order_bf16": bug(
        "bert", GELU, "order", after(GELU, gradient(lambda g: g.flip(1))), bf16, phase="backward"
    ),
    "conv_batch_norm_momentum": bug("conv", "block.1", None, attribute("block.1", momentum=0.01)),
    "conv_batch_norm_in_eval_bf16": bug("conv", "block.4", None, attribute("block.4", training=False), bf16),
    "conv_average_for_max_bf16": bug(
        "conv", "stem.3", "operators", replaced("stem.3", functools.partial(functional.avg_pool2d, kernel_size=2)), bf16
    ),
    "conv_flipped_kernel_autocast": bug(
        "conv", "block.3", "weight", edited("block.3.weight", lambda w: w.copy_(w.flip(-1))), autocast
    ),
    "conv_halved_gradient_bf16": bug(
        "conv", "block.3", "scale", after("block.3", HalvedGradient.apply), bf16, phase="backward"
    ),
    "distilgpt2_eps_bf16": bug(
        "distilgpt2", "transformer.h.0.ln_1", "argument", attribute("transformer.h.0.ln_1", eps=1e-2), bf16
    ),
    "distilgpt2_transposed_weight_bf16": bug(
        "distilgpt2",
        f"{GPT}.attn.c_proj",
        "weight",
        edited(f"{GPT}.attn.c_proj.weight", lambda w: w.copy_(w.T.clone())),
        bf16,
    ),
    "distilgpt2_halved_gradient_bf16": bug(
        "distilgpt2", f"{GPT}.mlp.act", "scale", after(f"{GPT}.mlp.act", HalvedGradient.apply), bf16, phase="backward"
    ),
    "smollm_overflow_fp16": bug(
        "smollm",
        f"{SMOL}.input_layernorm",
        "overflow",
        replaced(f"{SMOL}.input_layernorm", lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt() + 0 * x.pow(2)),
        fp16,
    ),
    "smollm_gelu_for_silu_bf16": bug(
        "smollm", f"{SMOL}.mlp.act_fn", "operators", replaced(f"{SMOL}.mlp.act_fn", functional.gelu), bf16
    ),
    "smollm_rolled_heads_bf16": bug(
        "smollm", f"{SMOL}.self_attn.v_proj", "order", after(f"{SMOL}.self_attn.v_proj", lambda y: y.roll(64, -1)), bf16
    ),
    "minilm_missing_bias_bf16": bug(
        "minilm", f"{MINILM}.output.dense", "weight", edited(f"{MINILM}.output.dense.bias", torch.zero_), bf16
    ),
    "minilm_downcast": bug(
        "minilm",
        f"{MINILM}.attention.self.key",
        "precision",
        after(f"{MINILM}.attention.self.key", lambda y: y.bfloat16().float()),
    ),
    "resnet50_stale_variance_bf16": bug(
        "resnet50",
        f"{RESNET}.normalization",
        "weight",
        edited(f"{RESNET}.normalization.running_var", lambda v: v.mul_(1.2)),
        bf16,
    ),
    "resnet50_reflected_padding_bf16": bug(
        "resnet50", f"{RESNET}.convolution", None, attribute(f"{RESNET}.convolution", padding_mode="reflect"), bf16
    ),
    "llama_two_bugs_bf16": Pair(
        "llama_left",
        (
            attribute("model.layers.0.self_attn", scaling=0.2),
            edited(f"{LAYER}.mlp.up_proj.weight", nn.init.orthogonal_),
            bf16,
        ),
        ("model.layers.0.self_attn", f"{LAYER}.mlp.up_proj"),
    ),
    "bert_two_bugs": Pair(
        "bert",
        (attribute("bert.embeddings.LayerNorm", eps=1e-5), after(GELU, HalvedGradient.apply)),
        ("bert.embeddings.LayerNorm", GELU),
    ),
    "t5_bucket_distance_bf16": bug(
        "t5",
        "encoder.block.0.layer.0.SelfAttention",
        None,
        attribute("encoder.block.0.layer.0.SelfAttention", relative_attention_max_distance=16),
        bf16,
    ),
    "t5_silu_for_relu_bf16": bug(
        "t5", f"{T5}.2.DenseReluDense.act", "operators", replaced(f"{T5}.2.DenseReluDense.act", functional.silu), bf16
    ),
    "t5_scaled_queries_bf16": bug(
        "t5", f"{T5}.1.EncDecAttention.q", "scale", after(f"{T5}.1.EncDecAttention.q", lambda y: y / 8), bf16
    ),
    "vit_swapped_channels_bf16": bug(
        "vit",
        "vit.embeddings.patch_embeddings.projection",
        "weight",
        edited("vit.embeddings.patch_embeddings.projection.weight", lambda w: w.copy_(w.flip(1))),
        bf16,
    ),
    "vit_last_token_dropped_fp16": bug(
        "vit",
        f"{VIT}.layernorm_after",
        None,
        after(f"{VIT}.layernorm_after", lambda y: functional.pad(y[:, :-1], (0, 0, 0, 1))),
        fp16,
    ),
    "vit_gradient_downcast": bug(
        "vit",
        f"{VIT}.layernorm_before",
        "precision",
        after(f"{VIT}.layernorm_before", gradient(lambda g: g.bfloat16().float())),
        phase="backward",
    ),
    "lstm_swapped_gates_bf16": bug(
        "lstm_train", "rnn", "weight", edited("rnn.weight_hh_l0", lambda w: w.copy_(w.roll(32, 0))), bf16
    ),
    "lstm_weight_decay": bug("lstm_train", "", "operators", sgd(weight_decay=0.01), phase="optimizer"),
    "gpt2_unscaled_upcast_attention": bug(
        "gpt2_train", f"{GPT_SMALL}.attn", None, attribute(f"{GPT_SMALL}.attn", scaling=1.0)
    ),
    "gpt2_clipped_gradient_autocast": bug(
        "gpt2_train",
        f"{GPT_SMALL}.mlp.c_fc",
        None,
        after(f"{GPT_SMALL}.mlp.c_fc", gradient(lambda g: g.clamp(min=0))),
        autocast,
        phase="backward",
    ),
    "moe_top_one_autocast": bug(
        "moe_train", "model.layers.1.mlp", None, attribute("model.layers.1.mlp.gate", top_k=1), autocast
    ),
    "vit_two_bugs": Pair(
        "vit",
        (attribute("vit.layers.0.layernorm_before", eps=1e-3), after("classifier", lambda y: y.flip(0))),
        ("vit.layers.0.layernorm_before", "classifier"),
    ),
}

TUNING = PLANTED | GROWN
