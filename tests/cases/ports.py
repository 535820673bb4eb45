"""Models of transformers or torch, each with a port that has the same weights in other modules.

Every model is called by `model.run(ids)`, which gives its logits as `[tokens, vocabulary]`.
"""

import copy
import functools
from typing import NamedTuple

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

HIDDEN, WIDE, HEADS, KV_HEADS, HEAD, LAYERS, VOCABULARY, LENGTH = 64, 96, 4, 2, 16, 3, 200, 12
IDS = torch.randint(1, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(1))
SIZES = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
SIZES |= {"initializer_range": 0.1, "use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
GROUPED = SIZES | {"intermediate_size": WIDE, "num_key_value_heads": KV_HEADS}


def logits(model, ids=IDS):
    if isinstance(model, Serving):
        return model(ids.flatten(), torch.arange(LENGTH).repeat(len(ids)))
    result = model(ids)
    return getattr(result, "logits", result).flatten(0, 1)


def forward(model):
    with torch.no_grad():
        logits(model)


def backward(model, ids=IDS):
    functional.cross_entropy(logits(model, ids).float(), ids.roll(-1, 1).flatten()).backward()


def train(model, steps=1, optimizer=torch.optim.AdamW):
    update = optimizer(model.parameters(), lr=1e-2)
    for step in range(steps):
        update.zero_grad()
        backward(model, IDS.roll(step, 1))
        update.step()


def varied(model):
    """With norms and biases as training leaves them."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def fuse(fused, *parts):
    for name, parameter in fused.named_parameters():
        parameter.data = torch.cat([part.get_parameter(name).data for part in parts])


# Llama, and a port as serving engines write it: flattened tokens, fused projections, the residual added in the norm


class AddNorm(nn.Module):
    keeps_old_residual = False

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(HIDDEN))

    def forward(self, x, residual=None):
        total = x.float() if residual is None else x.float() + residual.float()
        normed = (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * self.weight
        if residual is None:
            return normed
        return normed, residual if self.keeps_old_residual else total.to(x.dtype)


class Rotary(nn.Module):
    pairs_neighbours = False  # as GPT-J and Meta's own Llama do

    def forward(self, positions, q, k):
        angles = positions[:, None, None] * 10000.0 ** (-torch.arange(0, HEAD, 2) / HEAD)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)

        def rotated(x):
            x = x.view(len(x), -1, HEAD)
            a, b = (x[..., ::2], x[..., 1::2]) if self.pairs_neighbours else x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(1)

        return rotated(q), rotated(k)


class Core(nn.Module):
    def forward(self, q, k, v):
        q, k, v = (x.reshape(-1, LENGTH, x.shape[-1] // HEAD, HEAD).transpose(1, 2) for x in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).reshape(-1, HIDDEN)


class Attention(nn.Module):
    order = "qkv"

    def __init__(self):
        super().__init__()
        self.qkv_proj = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD, bias=False)
        self.rotary, self.core, self.o_proj = Rotary(), Core(), nn.Linear(HIDDEN, HIDDEN, bias=False)

    def forward(self, positions, x):
        sizes = [HIDDEN if name == "q" else KV_HEADS * HEAD for name in self.order]
        parts = dict(zip(self.order, self.qkv_proj(x).split(sizes, -1), strict=True))
        return self.o_proj(self.core(*self.rotary(positions, parts["q"], parts["k"]), parts["v"]))


class SiluAndMul(nn.Module):
    def forward(self, x):
        return functional.silu(x[..., :WIDE]) * x[..., WIDE:]


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.act_fn = nn.Linear(HIDDEN, 2 * WIDE, bias=False), SiluAndMul()
        self.down_proj = nn.Linear(WIDE, HIDDEN, bias=False)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.attn, self.ln2, self.ffn = AddNorm(), Attention(), AddNorm(), FeedForward()

    def forward(self, positions, x, residual):
        x, residual = (self.ln1(x), x) if residual is None else self.ln1(x, residual)
        x, residual = self.ln2(self.attn(positions, x), residual)
        return self.ffn(x), residual


class Decoder(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embed, self.final_norm = nn.Embedding(VOCABULARY, HIDDEN, 0), AddNorm()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, input_ids, positions):
        x, residual = self.embed(input_ids), None
        for block in self.blocks:
            x, residual = block(positions, x, residual)
        return self.final_norm(x, residual)[0]


class Serving(nn.Module):
    def __init__(self, original):
        super().__init__()
        source = original.model
        self.decoder, self.head = Decoder(len(source.layers)), nn.Linear(HIDDEN, VOCABULARY, bias=False)
        fuse(self.decoder.embed, source.embed_tokens)
        fuse(self.decoder.final_norm, source.norm)
        fuse(self.head, original.lm_head)
        if original.lm_head.weight is source.embed_tokens.weight:
            self.head.weight = self.decoder.embed.weight
        for block, layer in zip(self.decoder.blocks, source.layers, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            fuse(block.ln1, layer.input_layernorm)
            fuse(block.attn.qkv_proj, attention.q_proj, attention.k_proj, attention.v_proj)
            fuse(block.attn.o_proj, attention.o_proj)
            fuse(block.ln2, layer.post_attention_layernorm)
            fuse(block.ffn.gate_up_proj, mlp.gate_proj, mlp.up_proj)
            fuse(block.ffn.down_proj, mlp.down_proj)

    def forward(self, input_ids, positions):
        return self.head(self.decoder(input_ids, positions))


def llama(**settings):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED | settings)).eval()


def phi3(original):
    """It has Llama's names, but for its fused projections."""
    model = hf.Phi3ForCausalLM(hf.Phi3Config(**GROUPED, rms_norm_eps=1e-6)).eval()
    model.load_state_dict(original.state_dict(), strict=False)
    for mine, theirs in zip(model.model.layers, original.model.layers, strict=True):
        fuse(mine.self_attn.qkv_proj, theirs.self_attn.q_proj, theirs.self_attn.k_proj, theirs.self_attn.v_proj)
        fuse(mine.mlp.gate_up_proj, theirs.mlp.gate_proj, theirs.mlp.up_proj)
    return model


# GPT-2, whose Conv1D holds transposed weights, and a port with its names and Linear


class GptAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x):
        return self.c_proj(attend(*self.c_attn(x).chunk(3, -1)))


def attend(q, k, v):
    q, k, v = (x.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class GptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(HIDDEN), GptAttention(), nn.LayerNorm(HIDDEN)
        self.mlp = nn.Sequential()
        self.mlp.c_fc, self.mlp.gelu = nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU("tanh")
        self.mlp.c_proj = nn.Linear(4 * HIDDEN, HIDDEN)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class SmallGpt(nn.Module):
    def __init__(self, original):
        super().__init__()
        embeddings = {"wte": nn.Embedding(VOCABULARY, HIDDEN), "wpe": nn.Embedding(LENGTH, HIDDEN)}
        blocks = nn.ModuleList(GptBlock() for _ in range(LAYERS))
        self.transformer = nn.ModuleDict({**embeddings, "h": blocks, "ln_f": nn.LayerNorm(HIDDEN)})
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.lm_head.weight = self.transformer.wte.weight
        self.load_state_dict({name: w.t() if ".c_" in name else w for name, w in original.state_dict().items()})

    def forward(self, idx):
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.shape[1]))
        for block in self.transformer.h:
            x = block(x)
        return self.lm_head(self.transformer.ln_f(x))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, n_positions=LENGTH)).eval()


# torch's own encoder layers, with the sequence first, and a port with separate projections


class TorchEncoder(nn.Module):
    """Its layers begin as copies of each other."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, WIDE, dropout=0.0, activation="gelu")
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.encoder = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
        self.out = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, ids):
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        return self.out(self.encoder(self.embedding(ids).transpose(0, 1), mask, is_causal=True).transpose(0, 1))


class SeparateAttention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(HIDDEN, HIDDEN) for _ in range(4))
        parts = zip(fused.in_proj_weight.chunk(3), fused.in_proj_bias.chunk(3), strict=True)
        for linear, (weight, bias) in zip((self.query, self.key, self.value), parts, strict=True):
            linear.load_state_dict({"weight": weight, "bias": bias})
        fuse(self.output, fused.out_proj)

    def forward(self, x):
        return self.output(attend(self.query(x), self.key(x), self.value(x)))


class SeparateLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.attention, self.first, self.second = SeparateAttention(layer.self_attn), layer.norm1, layer.norm2
        self.mlp = nn.Sequential(layer.linear1, nn.GELU(), layer.linear2)

    def forward(self, x):
        x = self.first(x + self.attention(x))
        return self.second(x + self.mlp(x))


def separate(original):
    model = copy.deepcopy(original)
    return nn.Sequential(model.embedding, *map(SeparateLayer, model.encoder.layers), model.out)


# Mixtral, whose experts are stacked, and a port with a module for each


class Expert(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        for name, weight in zip(("w1", "w3", "w2"), (*gate_up.chunk(2), down), strict=True):
            self.add_module(name, nn.Linear(*weight.T.shape, bias=False))
            self.get_submodule(name).load_state_dict({"weight": weight})

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class ListOfExperts(nn.Module):
    def __init__(self, stacked):
        super().__init__()
        self.router = nn.Linear(HIDDEN, len(stacked.gate.weight), bias=False)
        fuse(self.router, stacked.gate)
        self.experts = nn.ModuleList(map(Expert, stacked.experts.gate_up_proj, stacked.experts.down_proj))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(tokens).float().softmax(-1).topk(2)
        shares, result = shares / shares.sum(-1, keepdim=True), torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == number)
            mixed = self.experts[number](tokens[rows]) * shares[rows, ranks, None]
            result = result.index_add(0, rows, mixed.to(x.dtype))
        return result.view_as(x)


def mixtral():
    config = hf.MixtralConfig(**GROUPED, num_local_experts=4)
    config._experts_implementation = "eager"
    return hf.MixtralForCausalLM(config).eval()


def unstacked(original):
    model = copy.deepcopy(original)
    for layer in model.model.layers:
        layer.mlp = ListOfExperts(layer.mlp)
    return model


class Models(NamedTuple):
    port: nn.Module
    original: nn.Module


PORTS = {
    "serving": (lambda: varied(llama()), Serving),
    "new_and_tied": (lambda: llama(tie_word_embeddings=True), Serving),  # all its norms hold ones
    "phi3": (lambda: varied(llama()), phi3),
    "gpt2": (lambda: varied(gpt2()), SmallGpt),
    "attention": (lambda: varied(TorchEncoder()), separate),
    "experts": (lambda: varied(mixtral()), unstacked),
}


@functools.cache
def _built(name):
    torch.manual_seed(0)
    original = PORTS[name][0]()
    return Models(PORTS[name][1](original).eval(), original)


def models(name, dtype=torch.float32, original_dtype=None):
    """Fresh copies. The original's buffers stay in float32, as `from_pretrained` leaves them."""
    port, original = copy.deepcopy(_built(name))
    for model, own in ((port, dtype), (original, original_dtype or dtype)):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(own)
    return Models(port, original)
