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
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf

import npu_probe
from tests.cases import jobs, zoo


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
        size = ((out.double() - x.double()).norm() / right.norm()).nan_to_num(math.inf, math.inf).item()
        _sizes.append(size if right.any() else 0.0)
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
    "whisper": Subject(
        zoo.whisper,
        (*_in("model.decoder.layers.2", "encoder_attn", "self_attn.k_proj", "fc1", ""), "model.encoder.conv2"),
        backward=False,
    ),
    "resnet50": Subject(
        jobs.resnet50,
        (*_in(_STAGE, "layer.1.convolution", "layer.0.normalization", "layer.2", ""), "classifier.1"),
        backward=False,
    ),
}
SUBJECTS = SMALL | PRETRAINED
PRECISIONS = ("float32", "float16", "bfloat16", "autocast")
LEVELS = ("L0", "L1", "mix")
TASKS = ("statistics", "tensor", "follow")  # with the last, the reference follows a target with tensors


class Setup(NamedTuple):
    """The reference runs in float32 with eager attention; the target in this precision, with fused attention."""

    subject: str  # of SUBJECTS, or of the zoo, whose models have no sites
    precision: str
    level: str
    task: str


@functools.lru_cache(1)
def _weights(subject):
    torch.manual_seed(0)
    return zoo.ZOO[subject]() if subject in zoo.ZOO else SUBJECTS[subject].build()


def _prepared(setup, is_target):
    model, precision = copy.deepcopy(_weights(setup.subject)), setup.precision if is_target else "float32"
    if is_target and getattr(model, "_supports_sdpa", False):
        model.set_attn_implementation("sdpa")
    dtype, job = torch.float32 if precision == "autocast" else getattr(torch, precision), model.job
    job.inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in job.inputs.items()}
    job.autocast_dtype = torch.bfloat16 if precision == "autocast" else None
    torch.manual_seed(job.seed)
    return model.to(dtype)


def _one_step(model, subject, optimizer):
    """Adds the sites. Returns a job: forward, and backward and the update where the subject has them."""
    for number, path in enumerate(subject.sites):
        add_site(model, path, unseen if number % 2 else operator)
    sited = with_update_sites(optimizer, {name: model.get_parameter(name) for name in subject.parameters})
    options = {"lr": 0.5, "momentum": 0.9} if optimizer is torch.optim.SGD else {"lr": 1e-2}
    update = sited(model.parameters(), **options)

    def body(model, inputs, end_step):
        (jobs.backward if subject.backward else jobs.forward)(model, inputs, end_step)
        if subject.parameters:
            update.step()

    return body


def record(setup, folder, is_target, follow=None):
    model, subject = _prepared(setup, is_target), SUBJECTS.get(setup.subject)
    # Adam needs master weights in float16, where the square of a small gradient is 0.
    needs_sgd = setup.precision == "float16"
    if subject:
        model.job.body = _one_step(model, subject, torch.optim.SGD if needs_sgd else subject.optimizer)
    elif needs_sgd:
        model.job.optimizer = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    task, options = "tensor" if setup.task == "follow" else setup.task, {"follow": follow} if follow else {}
    with npu_probe.capture(model, folder, level=setup.level, task=task, overwrite=True, **options) as probe:
        jobs.run(model, probe.step)
    return folder


class Mutant(NamedTuple):
    setup: Setup
    fault: str = "healthy"
    site: str = ""


class Score(NamedTuple):
    """Its pairs are in this order: the faulty run as the target, then as the reference."""

    mutant: Mutant
    size: float  # the relative error that the fault has added
    outcomes: tuple[str, str]
    resolutions: tuple[float, float]  # the worst that the result admits to
    typical_resolution: float
    answer: str  # the first culprit or gap, in words
    dumps: tuple[Path, Path]

    def __str__(self):
        (setup, fault, site), (target, reference) = self.mutant, self.dumps
        what = f"{fault} at {site}, size {self.size:.2g}" if site else fault
        outcomes = f"{' / '.join(self.outcomes)}, resolution {max(self.resolutions):.2g}"
        return f"{' '.join(setup)}: {what}: {outcomes}. {self.answer}\n    {target} {reference}"


def mutants(setup, seed, sites=1, faults=FAULTS):
    """The healthy pair, then each fault at this many sites. The draw does not depend on the level or the task."""
    yield Mutant(setup)
    if setup.subject not in SUBJECTS:
        return
    subject = SUBJECTS[setup.subject]
    places = {"forward": subject.sites, "backward": subject.sites * subject.backward, "optimizer": subject.parameters}
    for fault in faults:
        order = list(places[FAULTS[fault].phase])
        random.Random(f"{seed} {setup.subject} {setup.precision} {fault}").shuffle(order)
        yield from (Mutant(setup, fault, site) for site in order[:sites])


def outcome(mutant, result):
    """`found` if the first culprit is at the site and in its phase.

    Else `misplaced` (or `blamed`, for a healthy pair), `inconclusive` or `passed`.
    """
    if result.verdict in ("identical", "rounding"):
        return "passed"
    if not result.culprits:
        return "inconclusive"
    if mutant.fault == "healthy":
        return "blamed"
    phase, first = FAULTS[mutant.fault].phase, result.culprits[0]
    if phase == "optimizer":
        is_there = first.module == mutant.site.rpartition(".")[0] and first.parameter == mutant.site
    else:
        is_there = first.module == mutant.site
    return "found" if is_there and first.phase == phase else "misplaced"


def dumps(mutant, folder):
    """The faulty run, its reference, and the fault's size. Dumps that the folder holds already are used again."""
    folder = folder / "-".join(mutant.setup)
    reference, target = folder / "reference", folder / f"{mutant.fault}-{mutant.site}".rstrip("-")
    stamp = folder / f"{target.name}.json"
    if not stamp.exists():
        with fault_at(mutant.site, FAULTS.get(mutant.fault, Fault(None, "never"))) as sizes:
            record(mutant.setup, target, is_target=True)
        stamp.write_text(json.dumps(max(sizes, default=0.0)))
    leader = target if mutant.setup.task == "follow" else None
    reference = reference.with_name(f"{target.name}-follower") if leader else reference
    if not reference.exists():
        record(mutant.setup, folder / "unfinished", is_target=False, follow=leader).rename(reference)
    return target, reference, json.loads(stamp.read_text())


def _answer(results):
    culprits = [f"{c.module or 'the root'} ({c.phase}), {c.cause}: {c.detail}" for r in results for c in r.culprits]
    return next(iter([*culprits, *results[0].gaps, *results[1].gaps]), "")


def score(mutant, folder, compare=npu_probe.compare):
    target, reference, size = dumps(mutant, folder)
    results = compare(target, reference), compare(reference, target)
    outcomes = tuple(outcome(mutant, result) for result in results)
    worst = tuple(result.resolution.worst for result in results)
    return Score(mutant, size, outcomes, worst, results[0].resolution.typical, _answer(results), (target, reference))


def sweep(setup, folder, seed, sites=1, faults=FAULTS, keep=True, compare=npu_probe.compare):
    """The scores of one setup, without those of faults that changed nothing."""
    for mutant in mutants(setup, seed, sites, faults):
        scored = score(mutant, folder, compare)
        if not keep:
            for dump in scored.dumps[: 1 + (setup.task == "follow")]:
                shutil.rmtree(dump)
        if scored.size or mutant.fault == "healthy":
            yield scored
    if not keep:
        shutil.rmtree(scored.dumps[1].parent)


def gross_faults_that_passed(scores):
    return [each for each in scores if each.mutant.fault in GROSS and "passed" in each.outcomes]


def healthy_pairs_refused(scores):
    return [each for each in scores if each.mutant.fault == "healthy" and set(each.outcomes) != {"passed"}]


def passed_in_one_order_only(scores):
    return [each for each in scores if each.outcomes.count("passed") == 1]


def hidden_by_more_evidence(scores):
    """Faults that pass at mix or from tensors, though the same fault has a culprit at L0 or from statistics."""
    outcomes = {each.mutant: each.outcomes for each in scores}

    def is_hidden(mutant):
        poorer = [mutant.setup._replace(task="statistics")]
        poorer += [mutant.setup._replace(level="L0")] * (mutant.setup.level == "mix")
        return any(
            less in ("found", "misplaced") and more == "passed"
            for setup in poorer
            for less, more in zip(outcomes.get(mutant._replace(setup=setup), ()), outcomes[mutant], strict=False)
        )

    return [each for each in scores if is_hidden(each.mutant)]


def passed_above_the_resolution(scores):
    def is_above(each):
        orders = zip(each.outcomes, each.resolutions, strict=True)
        return any(outcome == "passed" and each.size > 2 * worst for outcome, worst in orders)

    return list(filter(is_above, scores))


VIOLATIONS = {
    "A gross fault passed": gross_faults_that_passed,
    "A healthy pair was refused": healthy_pairs_refused,
    "Rule A, only one order passed": passed_in_one_order_only,
    "Rule B, more evidence hid a finding": hidden_by_more_evidence,
    "Rule H, a fault above twice the worst resolution passed": passed_above_the_resolution,
}
