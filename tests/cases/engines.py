"""The calling conventions of vLLM and SGLang, in miniature. As a script: `python -m tests.cases.engines STYLE`.

Attention is a Python custom operator that finds its layer by name and writes a cache that is no argument of it. vLLM
replaces `__call__` on the inner model and may compile it. SGLang calls `forward` on the outer one.
"""

import sys
import weakref

import torch
from torch import nn

WIDTH = 16
_layers = weakref.WeakValueDictionary()
_library = torch.library.Library("engine", "FRAGMENT")
_library.define("attention(Tensor q, Tensor(a!) output, str layer) -> ()")


def _attend(q, output, layer):
    attention = _layers[layer]
    cache = attention.cache[0]
    cache[: len(q)] = q
    scores = q @ cache.T * attention.scale[0]
    output.copy_(attention.o(scores.softmax(-1) @ cache))


_library.impl("attention", _attend, "CPU")
torch.library.register_fake("engine::attention", lambda q, output, layer: None, lib=_library)


class Attention(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.o = name, nn.Linear(WIDTH, WIDTH)
        self.cache, self.scale = [torch.zeros(8, WIDTH)], [0.25]  # in lists, so that only the kernel sees them
        _layers[name] = self

    def forward(self, q):
        output = torch.empty_like(q)
        torch.ops.engine.attention(q, output, self.name)
        return output


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.qkv, self.attn = nn.Linear(WIDTH, WIDTH), Attention(f"layer {index}")

    def forward(self, x):
        return x + self.attn(self.qkv(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(32, WIDTH), nn.ModuleList(map(Layer, range(2)))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return x


class DecoratedDecoder(Decoder):
    compiled = None

    def __call__(self, *args):
        if self.compiled is None or torch.compiler.is_compiling():
            return self.forward(*args)
        return self.compiled(*args)


class LanguageModel(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.model = Decoder() if style in ("sglang", "bound") else DecoratedDecoder()
        self.lm_head = nn.Linear(WIDTH, 32)
        if style == "vllm_compiled":
            self.model.compiled = torch.compile(self.model.forward, fullgraph=True, backend="eager")

    def forward(self, ids):
        return self.lm_head(self.model(ids))


class Runner:
    def __init__(self, style):
        torch.manual_seed(0)
        self.model = DecoratedDecoder() if style == "bare" else LanguageModel(style)
        self._style, self._forward = style, self.model.forward

    @torch.inference_mode()
    def execute_model(self, ids):
        if self._style == "bound":  # it has looked `forward` up for good
            return self._forward(ids)
        return self.model.forward(ids) if self._style == "sglang" else self.model(ids)

    def _dummy_run(self):
        self.execute_model(torch.zeros(4, dtype=torch.long)).sum()

    def serve(self, warm_ups=0):
        """Three steps, with dummy runs before and between them."""
        results = []
        for step in range(3):
            for _ in range(warm_ups):
                self._dummy_run()
            results.append(self.execute_model(torch.arange(4) + step))
        return torch.stack(results)


if __name__ == "__main__":
    Runner(sys.argv[1]).serve(warm_ups=2)
