"""One small model as it was trained, as a serving engine would write it, and quantised, for docs/guide/symptoms.md."""

import argparse

import torch
from torch import nn
from torch.nn import functional

WIDTH = 64


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        hidden = self.norm(x)
        return x + self.down(functional.silu(self.gate(hidden)) * self.up(hidden))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(100, WIDTH), nn.Sequential(Layer(), Layer(), Layer())
        self.head = nn.Linear(WIDTH, 100)

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))


class Block(nn.Module):
    """It has one projection for two, and leaves the addition of the residual to the next block."""

    def __init__(self, layer, is_swapped):
        super().__init__()
        self.ln, self.gate_up, self.out = layer.norm, nn.Linear(WIDTH, 2 * WIDTH, bias=False), layer.down
        parts = (layer.up, layer.gate) if is_swapped else (layer.gate, layer.up)
        self.gate_up.weight.data = torch.cat([part.weight.data for part in parts])

    def forward(self, x, residual):
        residual = x if residual is None else x + residual
        gate, up = self.gate_up(self.ln(residual)).chunk(2, -1)
        return self.out(functional.silu(gate) * up), residual


class Serving(nn.Module):
    def __init__(self, original, bug):
        super().__init__()
        self.tokens, self.logits = original.embed, original.head
        self.blocks = nn.ModuleList(Block(layer, bug and n == 1) for n, layer in enumerate(original.layers))

    def forward(self, ids):
        x, residual = self.tokens(ids), None
        for block in self.blocks:
            x, residual = block(x, residual)
        return self.logits(x + residual)


class Int8Linear(nn.Module):
    def __init__(self, linear, is_stale):
        super().__init__()
        self.register_buffer("scale", linear.weight.data.abs().amax(1, keepdim=True) / (381 if is_stale else 127))
        self.register_buffer("integers", (linear.weight.data / self.scale).round().clamp(-127, 127).to(torch.int8))

    def forward(self, x):
        return functional.linear(x, self.integers * self.scale)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("original", "serving", "int8"))
    parser.add_argument("--bug", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, ids = Original(), torch.randint(100, (2, 8))
    if options.model == "serving":
        model, ids = Serving(model, options.bug), ids.flatten()
    for number, layer in enumerate(model.layers if options.model == "int8" else ()):
        layer.up, layer.down = Int8Linear(layer.up, False), Int8Linear(layer.down, options.bug and number == 1)
    with torch.no_grad():
        model(ids)


if __name__ == "__main__":
    main()
