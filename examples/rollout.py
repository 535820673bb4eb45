"""A rollout with a cache, and the trainer's one forward pass over its tokens. It knows nothing of npu_probe."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug, self.qkv, self.out = bug, nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x, cache):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        cache[:] = (k[:, :, -8:], v[:, :, -8:]) if self.bug == "window" else (k, v)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)
        return self.out(attended.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.tokens, self.places, self.head = nn.Embedding(100, 64), nn.Embedding(16, 64), nn.Linear(64, 100)
        self.layers = nn.ModuleList([Attention(None), Attention(bug), Attention(None)])

    def forward(self, ids, positions, caches):
        x = self.tokens(ids) + self.places(positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = x + layer(x, cache)
        return self.head(x)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["generate", "score"])
    parser.add_argument("tokens", type=Path, help="the file that the first writes and the second reads")
    parser.add_argument("--bug", choices=["window"], help="one layer's cache keeps only the last 8 tokens")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, caches = Model(options.bug).bfloat16(), [[], [], []]
    if options.role == "score":
        ids = torch.load(options.tokens, weights_only=True)
        model(ids, torch.arange(ids.shape[1]), caches)
        return
    new = ids = torch.randint(100, (2, 6))
    while ids.shape[1] < 14:
        new = model(new, torch.arange(ids.shape[1])[-new.shape[1] :], caches)[:, -1:].argmax(-1)
        ids = torch.cat([ids, new], 1)
    torch.save(ids, options.tokens)


if __name__ == "__main__":
    main()
