"""The faults of mutants.py, planted in a port and scored against its original, which has no such sites."""

import functools
import random
from typing import NamedTuple

import torch

import npu_probe
from tests.cases import mutants, ports
from tests.cases.mutants import FAULTS, GROSS, Fault


def _in(layer, *paths):
    return tuple(f"{layer}.{path}".rstrip(".") for path in paths)


# For each port: modules, and parameters.
SITES = {
    "serving": (
        (
            "decoder.embed",
            "head",
            *_in("decoder.blocks.1", "ln1", "attn.qkv_proj", "attn.core", "attn", "ffn.act_fn", "ffn.down_proj", ""),
        ),
        _in("decoder.blocks.1", "attn.qkv_proj.weight", "ffn.down_proj.weight", "ln2.weight"),
    ),
    "phi3": (
        _in("model.layers.0", "self_attn.qkv_proj", "mlp.gate_up_proj", "mlp", "post_attention_layernorm"),
        ("model.layers.2.mlp.gate_up_proj.weight", "lm_head.weight"),
    ),
    "gpt2": (
        _in("transformer.h.1", "attn.c_attn", "attn.c_proj", "mlp.gelu", "ln_2", ""),
        _in("transformer.h.0", "attn.c_proj.weight", "mlp.c_fc.bias"),
    ),
    "attention": (_in("2", "attention.value", "attention", "mlp.0", "second"), ("1.attention.query.weight",)),
    "experts": (
        _in("model.layers.1.mlp", "experts.1.w3", "experts.2", "router", ""),
        ("model.layers.1.mlp.experts.0.w2.weight",),
    ),
}


class Score(NamedTuple):
    """Its outcomes have the port as the target, then as the reference."""

    setup: mutants.Setup
    fault: str
    site: str
    outcomes: tuple[str, ...]  # as in mutants.py, or "around": in a module around the site, which has no partner
    answer: str


def _record(setup, side, folder, **options):
    model = ports.models(setup.subject, getattr(torch, setup.precision), torch.float32)[side]
    modules, parameters = SITES[setup.subject] if side == 0 else ((), ())
    for number, path in enumerate(modules):
        mutants.add_site(model, path, mutants.unseen if number % 2 else mutants.operator)
    optimizer = mutants.with_update_sites(torch.optim.SGD, {name: model.get_parameter(name) for name in parameters})
    task = "tensor" if setup.task == "follow" else setup.task
    with npu_probe.capture(model, folder, level=setup.level, task=task, overwrite=True, **options):
        ports.train(model, optimizer=lambda parameters, lr: optimizer(parameters, lr=0.5))
    return folder


def _outcome(result, fault, site, names):
    """`names` has the port's modules for the original's, if that is the target."""
    if not result.culprits:
        return "passed" if result.passed else "inconclusive"
    first = result.culprits[0]
    if fault not in FAULTS or first.phase != FAULTS[fault].phase:
        return "misplaced"
    module, site = (
        names.get(first.module, first.module),
        site.rpartition(".")[0] if first.phase == "optimizer" else site,
    )
    return "found" if module == site else "around" if site.startswith(f"{module}.") else "misplaced"


def sweep(setup, folder, seed=0, sites=1, faults=GROSS):
    """The healthy pair, then each fault at this many sites."""
    modules, parameters = SITES[setup.subject]
    original = functools.cache(lambda: _record(setup, 1, folder / "original"))
    planted = [("healthy", "")]
    for fault in faults:
        places = list(parameters if FAULTS[fault].phase == "optimizer" else modules)
        random.Random(f"{seed} {setup.subject} {fault}").shuffle(places)
        planted += [(fault, site) for site in places[:sites]]
    for fault, site in planted:
        with mutants.fault_at(site, FAULTS.get(fault, Fault(None, "never"))) as sizes:
            port = _record(setup, 0, folder / "port")
        if site and not any(sizes):
            continue
        other = _record(setup, 1, folder / "follower", follow=port) if setup.task == "follow" else original()
        results = npu_probe.compare(port, other), npu_probe.compare(other, port)
        names = {part: path for key, path in results[1].map.items() for part in key.split(", ")}
        outcomes = _outcome(results[0], fault, site, {}), _outcome(results[1], fault, site, names)
        answers = [f"{c.module} ({c.phase}): {c.detail}" for result in results for c in result.culprits[:1]]
        yield Score(setup, fault, site, outcomes, " | ".join(answers or results[0].gaps[:1]))
