"""Faulty kernels, planted in bulk: every fault at every site of a model, and a sweep that scores `compare` on them.

A site is a module whose result passes through one opaque kernel in both runs, or a parameter whose update does. The
kernel is the identity until a fault is switched on, so no argument and no operator name gives the fault away.
"""

import contextlib
import copy
import functools
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import transformers as hf

import npu_probe
from tests.cases import jobs


class Fault(NamedTuple):
    change: Callable | None  # from the right tensor, in float64, to the wrong one
    phase: str = "forward"


def noise(size):
    """Adds this much relative L2 error, spread over all elements."""

    def change(x):
        draw = torch.randn(x.shape, generator=torch.Generator().manual_seed(1), dtype=x.dtype)
        return x + draw * (size * x.norm() / draw.norm())

    return change


def on_rows(edit):
    def change(x):
        rows = x.reshape(-1, x.shape[-1]).clone()
        edit(rows)
        return rows.view(x.shape)

    return change


GROSS = {
    "zeros": Fault(torch.zeros_like),
    "sign": Fault(torch.neg),
    "halved": Fault(lambda x: x / 2),
    "shifted_rows": Fault(lambda x: x.roll(1, -2)),
    "zero_tail": Fault(on_rows(lambda rows: rows[-max(1, len(rows) // 8) :].zero_())),
    "stale_input": Fault(lambda x: x.roll(1, 0)),  # the result for another sample
    "unwritten": Fault(None),
    "backward_zeros": Fault(torch.zeros_like, "backward"),
    "backward_sign": Fault(torch.neg, "backward"),
    "backward_halved": Fault(lambda x: x / 2, "backward"),
    "missing_gradient": Fault(None, "backward"),
    "update_lost": Fault(torch.zeros_like, "optimizer"),
    "update_reversed": Fault(torch.neg, "optimizer"),
}
SUBTLE = {
    "noise_10%": Fault(noise(0.10)),
    "noise_3%": Fault(noise(0.03)),
    "noise_1%": Fault(noise(0.01)),
    "scale_1%": Fault(lambda x: x * 1.01),
    "one_row_halved": Fault(on_rows(lambda rows: rows[len(rows) // 2].mul_(0.5))),
    "last_element": Fault(on_rows(lambda rows: rows[-1, -1].add_(rows.abs().max()))),
    "backward_noise_10%": Fault(noise(0.10), "backward"),
    "backward_noise_2%": Fault(noise(0.02), "backward"),
    "update_halved": Fault(lambda x: x / 2, "optimizer"),
}
FAULTS = GROSS | SUBTLE

_active = {}  # the fault, by site and phase
_sizes = []  # the relative error that it has added, in each call


def _launch(x, out, site, phase, origin=0.0):
    """Fills `out` as a Triton kernel would, behind the dispatcher's back. A fault acts on `x - origin`."""
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        fault = _active.get((site, phase))
        if fault is None:
            out.copy_(x)
            return out
        right = x.double() - origin
        if fault.change is not None:
            out.copy_(origin + fault.change(right))
        _sizes.append(((out.double() - x.double()).norm() / right.norm()).nan_to_num(math.inf, math.inf).item())
        _sizes[-1] *= bool(right.any())
    return out


@torch.library.custom_op("mutants::kernel", mutates_args=())
def operator(x: torch.Tensor, site: str, phase: str) -> torch.Tensor:
    return _launch(x, torch.empty_like(x), site, phase)


@torch.library.custom_op("mutants::update", mutates_args=("parameter",))
def update(parameter: torch.Tensor, old: torch.Tensor, site: str) -> None:
    _launch(parameter.clone(), parameter, site, "optimizer", old.double())


def unseen(x, site, phase):
    return _launch(x, torch.empty_like(x), site, phase)


class Site(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel, site):
        ctx.kernel, ctx.site = kernel, site
        return kernel(x, site, "forward")

    @staticmethod
    def backward(ctx, gradient):
        if _active.get((ctx.site, "backward")) == GROSS["missing_gradient"]:
            _sizes.append(1.0)
            return None, None, None
        return ctx.kernel(gradient, ctx.site, "backward"), None, None


def add_site(model, path, kernel):
    module = model.get_submodule(path)
    forward = module.forward

    @functools.wraps(forward)
    def with_site(*args, **kwargs):
        result = forward(*args, **kwargs)
        if isinstance(result, tuple):
            return Site.apply(result[0], kernel, path), *result[1:]
        return Site.apply(result, kernel, path)

    module.forward = with_site


def with_update_sites(optimizer, parameters):
    class Sited(optimizer):
        @torch.no_grad()
        def step(self):
            old = {name: parameter.clone() for name, parameter in parameters.items()}
            super().step()
            for name, parameter in parameters.items():
                update(parameter, old[name], name)

    return Sited


@contextlib.contextmanager
def fault_at(site, fault):
    _active[site, fault.phase] = fault
    _sizes.clear()
    try:
        yield _sizes
    finally:
        _active.clear()


@dataclass(frozen=True)
class Subject:
    build: Callable
    sites: tuple[str, ...]  # every second one gets a kernel that the dispatcher cannot see
    parameters: tuple[str, ...] = ()
    optimizer: type = torch.optim.AdamW
    backward: bool = True


def _in(layer, *paths):
    return tuple(f"{layer}.{path}".rstrip(".") for path in paths)


def _unpadded(name):
    model = jobs.language_model(name, jobs.backward, "right")
    ids = model.job.inputs["input_ids"][0]
    ids = torch.stack([ids, ids.flip(0)])
    model.job.inputs = {"input_ids": ids, "labels": ids}
    return model


def _bert():
    config = hf.BertConfig(**jobs.SMALL, initializer_range=0.1)
    return jobs.with_job(hf.BertForMaskedLM(config).eval(), jobs.tokens(), jobs.backward)


_DECODER = ("mlp.act_fn", "self_attn.v_proj", "post_attention_layernorm", "self_attn", "mlp", "")
SMALL = {
    "llama": Subject(
        lambda: jobs.llama(jobs.backward),
        ("model.embed_tokens", *_in("model.layers.1", *_DECODER), "model.layers.0.self_attn.q_proj", "lm_head"),
        ("model.layers.0.mlp.up_proj.weight", "model.layers.1.input_layernorm.weight", "lm_head.weight"),
    ),
    "bert": Subject(
        _bert,
        (
            *_in("bert.encoder.layer.0", "attention.self.key", "attention.self", "intermediate", "output.LayerNorm"),
            *("bert.encoder.layer.1.output", "bert.embeddings", "cls.predictions.decoder"),
        ),
        _in("bert.encoder.layer.1", "output.dense.bias", "attention.self.value.weight"),
    ),
    "conv": Subject(
        lambda: jobs.convnet(jobs.backward),
        ("stem.0", "stem.3", "stem", "block.1", "block.3", "block", "head"),
        ("block.0.weight", "head.bias"),
        torch.optim.SGD,
    ),
    "moe": Subject(
        lambda: jobs.mixtral(jobs.backward),
        (*_in("model.layers.0", "mlp.experts", "self_attn.o_proj", "mlp"), "model.layers.1.self_attn", "model.norm"),
        ("model.layers.1.mlp.experts.down_proj", "model.layers.0.self_attn.k_proj.weight"),
    ),
}
_STAGE = "resnet.encoder.stages.2.layers.1"
PRETRAINED = {
    "distilgpt2": Subject(
        lambda: _unpadded("distilbert/distilgpt2"),
        (*_in("transformer.h.3", "mlp.act", "attn.c_attn", "ln_2", "attn", "mlp"), "transformer.ln_f"),
    ),
    "smollm": Subject(
        lambda: _unpadded("HuggingFaceTB/SmolLM2-135M-Instruct"), (*_in("model.layers.17", *_DECODER), "model.norm")
    ),
    "resnet50": Subject(
        jobs.resnet50,
        (*_in(_STAGE, "layer.1.convolution", "layer.0.normalization", "layer.2", ""), "classifier.1"),
        backward=False,
    ),
}
SUBJECTS = SMALL | PRETRAINED
PRECISIONS = ("float32", "float16", "bfloat16", "autocast")


class Setup(NamedTuple):
    """The reference runs in float32 with eager attention; the target in this precision, with fused attention."""

    subject: str
    precision: str
    level: str
    task: str


@functools.lru_cache(1)
def _weights(subject):
    torch.manual_seed(0)
    return SUBJECTS[subject].build()


def record(setup, folder, is_target):
    """One step: forward, and backward and the update where the subject has them."""
    subject, model = SUBJECTS[setup.subject], copy.deepcopy(_weights(setup.subject))
    precision, inputs = setup.precision if is_target else "float32", model.job.inputs
    if is_target and getattr(model, "_supports_sdpa", False):
        model.set_attn_implementation("sdpa")
    dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
    model.to(dtype)
    inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}
    for number, path in enumerate(subject.sites):
        add_site(model, path, unseen if number % 2 else operator)
    sited = with_update_sites(subject.optimizer, {name: model.get_parameter(name) for name in subject.parameters})
    # The square of a small gradient is 0 in float16, so Adam needs a larger `eps` there than its default.
    options = {"lr": 2e-2, "eps": 1e-4} if subject.optimizer is torch.optim.AdamW else {"lr": 0.5, "momentum": 0.9}
    optimizer = sited(model.parameters(), **options)
    with npu_probe.capture(model, folder, level=setup.level, task=setup.task, overwrite=True):
        with torch.autocast("cpu", torch.bfloat16, precision == "autocast"), torch.set_grad_enabled(subject.backward):
            result = model(**inputs)
        if subject.backward:
            (result if torch.is_tensor(result) else result.loss).backward()
        if subject.parameters:
            optimizer.step()
    return folder


class Mutant(NamedTuple):
    setup: Setup
    fault: str  # or "healthy"
    site: str


class Score(NamedTuple):
    mutant: Mutant
    size: float  # the relative error that the fault has added
    outcomes: tuple[str, str]  # with the faulty run as the target, and as the reference
    resolution: tuple[float, float]  # the worst that a pass admits to, in each order


def mutants(setup, seed, sites=1, faults=FAULTS):
    """Each fault at this many sites, drawn at random."""
    subject, generator = SUBJECTS[setup.subject], random.Random(f"{seed} {setup.subject} {setup.precision}")
    places = {"forward": subject.sites, "backward": subject.sites * subject.backward, "optimizer": subject.parameters}
    for name, fault in faults.items():
        for site in generator.sample(places[fault.phase], min(sites, len(places[fault.phase]))):
            yield Mutant(setup, name, site)


def outcome(mutant, result):
    """`found` if the first culprit is at the site and in its phase; else `misplaced`, `inconclusive` or `passed`."""
    if not result.culprits:
        return "inconclusive" if result.verdict == "inconclusive" else "passed"
    if mutant.fault == "healthy":
        return "blamed"
    phase, first = FAULTS[mutant.fault].phase, result.culprits[0]
    module = mutant.site.rpartition(".")[0] if phase == "optimizer" else mutant.site
    return "found" if (first.module, first.phase) == (module, phase) else "misplaced"


def dumps(mutant, folder):
    """The faulty run, its reference, and the fault's size. Dumps that the folder holds already are used again."""
    folder = folder / "-".join(mutant.setup)
    reference, target = folder / "reference", folder / f"{mutant.fault}-{mutant.site}"
    stamp = folder / f"{target.name}.json"
    if not reference.exists():
        record(mutant.setup, folder / "unfinished", is_target=False).rename(reference)
    if not stamp.exists():
        with fault_at(mutant.site, FAULTS.get(mutant.fault, Fault(None, "never"))) as sizes:
            record(mutant.setup, target, is_target=True)
        stamp.write_text(json.dumps(max(sizes, default=0.0)))
    return target, reference, json.loads(stamp.read_text())


def score(mutant, folder):
    target, reference, size = dumps(mutant, folder)
    results = npu_probe.compare(target, reference), npu_probe.compare(reference, target)
    worst = tuple(result.resolution.worst if hasattr(result, "resolution") else math.inf for result in results)
    return Score(mutant, size, tuple(outcome(mutant, result) for result in results), worst)
