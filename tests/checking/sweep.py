"""Faults planted in the results of recorded operators, and healthy training steps. benchmarks/replay.py runs all."""

import dataclasses
import math

import torch
import torch.nn.functional as F
import transformers as hf

import npu_probe
from npu_probe.checking import operators
from npu_probe.checking.dumps import read_call
from npu_probe.checking.judging import judge

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def causal(x, fill):
    return x + torch.full_like(x, fill).triu(1)


def attention(x):
    q, k, v = (each.view(2, -1, 16, 16) for each in (x, x.flip(0), x.roll(1, 1)))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def rows(x):
    return torch.randint(len(x), (len(x),))


# Each takes a square matrix, and runs forward and backward.
PROGRAMS = {
    "elementwise": lambda x: [F.silu(x), F.gelu(x), x.tanh(), x.exp(), x.relu(), x / (x.abs() + 1).sqrt(), x.t() - x],
    "poles": lambda x: [x.detach().abs().tril().log(), x.detach().tril().reciprocal(), x.detach().sqrt()],
    "steps": lambda x: [x.round().floor(), x.round() == 1, x > 0.1, x.round().long(), x.clamp(-1, 1)],
    "reductions": lambda x: [x.sum(0), x.mean(), x.var(1), x.norm(dim=1), x.logsumexp(0), x.cumsum(1), x.amax(0)],
    "choices": lambda x: [x.argmax(1), x.topk(4).values, x.sort().values, x.max(0).values],
    "matmul": lambda x: [x @ x.flip(0), F.linear(x, x.flip(1), x[0]), x.view(4, -1, len(x)) @ x.view(4, len(x), -1)],
    "softmax": lambda x: [x.softmax(-1), (4 * x).log_softmax(-1), F.cross_entropy(x, rows(x))],
    "masks": lambda x: [causal(x, fill).softmax(-1) for fill in (-1e4, torch.finfo(x.dtype).min, -math.inf)],
    "norms": lambda x: [
        F.layer_norm(x, x.shape[1:], x[0], x[1]),
        F.group_norm(x.view(4, 8, -1), 2),
        F.batch_norm(x, None, None, training=True),
        F.rms_norm(x, x.shape[1:]),
    ],
    "conv": lambda x: [
        F.conv2d(x.view(2, 4, 8, -1), x.flatten()[:288].view(8, 4, 3, 3), padding=1),
        F.max_pool2d(x[None], 2),
        F.avg_pool2d(x[None], 2),
    ],
    "attention": lambda x: [attention(x)],
    "index": lambda x: [F.embedding(rows(x), x), x.index_select(0, rows(x)), x.gather(1, rows(x)[:, None]), x[rows(x)]],
    "lists": lambda x: [torch.cat([x, x.t()]), *torch._foreach_mul([x.detach(), x.detach()[0]], 0.3)],
}


def recorded_calls(program, dtype, size, folder):
    """A program's calls, the first of each operator, shape and kind of mask; and the flags of their dump."""
    x = torch.randn(size, size).to(dtype).requires_grad_()
    with npu_probe.capture(folder, task="tensor"):
        for result in PROGRAMS[program](x):
            if result.requires_grad:
                torch.autograd.grad(result, x, torch.randn_like(result))
    run, calls = npu_probe.load(folder), {}
    for record in run.records():
        is_whole = all(value.content.saved for value in record.outputs)
        is_random = "random" in record.flags and "attention" not in record.op
        if record.kind == "op" and is_whole and not is_random and not operators.computes_nothing(record.op):
            first = record.outputs[0]
            key = record.op, first.shape, first.inf_count, min(first.min or 0, -1e3)
            calls.setdefault(key, read_call(record, 2**33))
    return list(calls.values()), run.header().flags


def ordinary(y):
    """The magnitudes of the elements that are neither masks nor NaN nor infinite, and zero for the rest."""
    return y.double().abs().where(y.isfinite() & (y.double() > -1e3), 0)


def shifted(y, where):
    """Off by half of its own size or of a large element's, whichever is more. Integers are off by one."""
    flat = y.flatten().clone()
    if not y.is_floating_point():
        flat[where] = ~flat[where] if y.dtype == torch.bool else flat[where] + 1
    else:
        sizes = ordinary(flat)
        large = sizes[sizes > 0].quantile(0.9) if sizes.any() else 1.0
        old = flat[where].double()
        flat[where] = (old + 0.5 * old.abs().nan_to_num(0, 0).clamp(min=large)).to(y.dtype)
    return flat.view(y.shape)


def replaced(y, among, value):
    """One element of those in `among` gets this value."""
    places, flat = among.flatten().nonzero(), y.flatten().clone()
    if y.is_floating_point() and len(places):
        flat[places[torch.randint(len(places), ())]] = value
    return flat.view(y.shape)


def other_dtype(y):
    narrower = {torch.float32: torch.bfloat16, torch.int64: torch.int32, torch.bool: torch.uint8}
    return y.to(narrower.get(y.dtype, torch.float32))


# Each returns a wrong result, None for none at all, or an equal one if it does not apply.
FAULTS = {
    "first element": lambda y: shifted(y, 0),
    "last element": lambda y: shifted(y, -1),
    "random element": lambda y: shifted(y, int(torch.randint(y.numel(), ()))),
    "last row": lambda y: shifted(y, slice(-y.shape[-1], None)) if y.dim() > 1 else y,
    "zeros": torch.zeros_like,
    "sign": lambda y: y if y.dtype == torch.bool else -y,
    "5% too large": lambda y: y * 1.05 if y.is_floating_point() else y,
    "NaN for a number": lambda y: replaced(y, y.isfinite(), math.nan),
    "Inf for a number": lambda y: replaced(y, ordinary(y) > 0, math.inf),
    "NaN for Inf": lambda y: replaced(y, y.isinf(), math.nan),
    "Inf for NaN": lambda y: replaced(y, y.isnan(), -math.inf),
    "Inf for -Inf": lambda y: replaced(y, y.isneginf(), math.inf),
    "a number for Inf": lambda y: replaced(y, y.isinf(), -6e4),
    "a number for NaN": lambda y: replaced(y, y.isnan(), 0),
    "NaN elsewhere": lambda y: y.roll(1) if y.isnan().any() else y,
    "another dimension": lambda y: y[None],
    "a row short": lambda y: y[:-1] if y.dim() else y,
    "another dtype": other_dtype,
    "no result": lambda y: None,
}


def planted(call):
    """Each fault in each result of a call: the fault's name, the result's path, and the call with it."""
    for path, right in call.outputs.items():
        if not right.numel() or is_free(call, path):
            continue
        for name, fault in FAULTS.items():
            wrong = fault(right)
            if wrong is None:
                if len(call.outputs) > 1 and path not in call.inputs:
                    rest = {other: each for other, each in call.outputs.items() if other != path}
                    yield name, path, dataclasses.replace(call, outputs=rest)
            elif differs(wrong, right) and not (wrong.dtype != right.dtype and may_have_any_dtype(call, path)):
                yield name, path, dataclasses.replace(call, outputs=call.outputs | {path: wrong})


def differs(wrong, right):
    if (wrong.shape, wrong.dtype) != (right.shape, right.dtype):
        return True
    return not ((wrong == right) | (wrong.isnan() & right.isnan())).all()


def is_free(call, path):
    """Results that docs/internals/blame.md leaves to the backend."""
    if "output_mask" in call.arguments:
        return not call.arguments["output_mask"][int(path[-1])]
    return path == "output.1" and ("nll_loss" in call.op or "max_pool" in call.op)


def may_have_any_dtype(call, path):
    """An argument that was written in place, a norm's statistics, and what takes torch's default dtype."""
    is_statistic = "norm" in call.op and "backward" not in call.op and path in ("output.1", "output.2")
    return path in call.inputs or is_statistic or not (call.inputs or call.arguments.get("dtype"))


def sweep(program, dtype, size, folder):
    """The operator, the fault or None, the result's path and the outcome, for each healthy and each faulty call."""
    calls, flags = recorded_calls(program, dtype, size, folder)
    for call in calls:
        yield call.op, None, "", judge(call, flags)[0]
        for fault, path, faulty in planted(call):
            yield call.op, fault, path, judge(faulty, flags)[0]


SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


def language_model(kind, config, layers, **more):
    ids = torch.randint(1, SIZES["vocab_size"], (2, 12))
    mask = torch.ones_like(ids)
    mask[1, -4:] = 0
    model = kind(config(**SIZES, num_hidden_layers=layers, **more))
    return model, {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def resnet(layers):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16][:layers], depths=[1] * layers, num_labels=5)
    return hf.ResNetForImageClassification(config), {
        "pixel_values": torch.randn(4, 3, 32, 32),
        "labels": torch.arange(4),
    }


MODELS = {
    "llama": lambda layers: language_model(hf.LlamaForCausalLM, hf.LlamaConfig, layers, num_key_value_heads=1),
    "bert": lambda layers: language_model(hf.BertForMaskedLM, hf.BertConfig, layers, attn_implementation="eager"),
    "resnet": resnet,
    "mixtral": lambda layers: language_model(
        hf.MixtralForCausalLM, hf.MixtralConfig, layers, num_key_value_heads=1, num_local_experts=3
    ),
}


def record_training(name, dtype, folder, task, layers=1, steps=1):
    """Forward, backward, clipping and AdamW. float16 needs a larger `eps`, or Adam divides by zero."""
    model, inputs = MODELS[name](layers)
    model.to(dtype).train()
    inputs = {key: each.to(dtype) if each.is_floating_point() else each for key, each in inputs.items()}
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4 if dtype == torch.float16 else 1e-8)
    with npu_probe.capture(model, folder, task=task):
        for _ in range(steps):
            optimizer.zero_grad()
            model(**inputs).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return npu_probe.load(folder)
