"""Model-labelled pairs that were written after the rules of blame were settled, mostly on other architectures."""

import functools

import torch
from torch.nn import functional

from tests.cases.pairs import Pair, attribute, autocast, bug, edited, gradient, healthy, job_with, replaced
from tests.cases.planted import after, bf16, checkpointed, fp16, sdpa


def sgd(**options):
    return job_with(optimizer=functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, **options))


T5, VIT, GPT = "decoder.block.2.layer", "vit.layers.1", "transformer.h.1"
HELD_OUT = {
    "t5_bf16": healthy("t5", bf16),
    "t5_autocast": healthy("t5", autocast),
    "vit_sdpa_fp16": healthy("vit", sdpa, fp16),
    "vit_checkpointed_bf16": healthy("vit", checkpointed, bf16),
    "lstm_train_bf16": healthy("lstm_train", bf16),
    "gpt2_train_sdpa": healthy("gpt2_train", sdpa),
    "moe_train_autocast": healthy("moe_train", autocast),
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
    "gpt2_unscaled_upcast_attention": bug("gpt2_train", f"{GPT}.attn", None, attribute(f"{GPT}.attn", scaling=1.0)),
    "gpt2_clipped_gradient_autocast": bug(
        "gpt2_train",
        f"{GPT}.mlp.c_fc",
        None,
        after(f"{GPT}.mlp.c_fc", gradient(lambda g: g.clamp(min=0))),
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
