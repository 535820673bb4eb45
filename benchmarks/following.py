"""Times a following step against a step that is recorded with tensors. docs/reference/measurements.md has the figures.

python -m benchmarks.following [--rounds N]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf

import npu_probe

SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}


def train(model, ids):
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters()).step()


def decode(model, ids):
    model.generate(ids[:, :16], max_new_tokens=16, min_new_tokens=16, do_sample=False, pad_token_id=0)


def seconds(work, dtype, folder, **options):
    """From the start of the capture until its dump is whole."""
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_attention_heads=4)).to(dtype)
    ids, start = torch.randint(1, 4096, (4, 128)), time.perf_counter()
    with npu_probe.capture(model, folder, task="tensor", overwrite=True, **options):
        work(model, ids)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print("| Work | Level | Recording with tensors, s | Following, s | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        leader, own = Path(scratch, "leader"), Path(scratch, "own")
        for work in (train, decode):
            for level in ("L0", "mix"):
                seconds(work, torch.bfloat16, leader, level=level)
                times = [
                    (seconds(work, torch.float32, own, level=level), seconds(work, torch.float32, own, follow=leader))
                    for _ in range(rounds)
                ]
                free, following = map(statistics.median, zip(*times, strict=True))
                print(f"| {work.__name__} | `{level}` | {free:.2f} | {following:.2f} | {following / free:.2f} |")


if __name__ == "__main__":
    main()
