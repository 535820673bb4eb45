"""The sweep's faults, planted in a run whose reference lays the same tokens out in another way."""

import torch

import npu_probe
from tests.cases import mutants, token_layouts

SITES = (
    "model.embed_tokens",
    *(f"model.layers.1.{path}" for path in ("mlp.act_fn", "self_attn.v_proj", "input_layernorm", "self_attn", "mlp")),
    *("model.layers.2", "lm_head"),
)


def record(folder, layout, dtype=torch.float32, attention="sdpa", in_steps=False, **options):
    model = token_layouts.language_model(dtype, attention=attention)
    for number, path in enumerate(SITES):
        mutants.add_site(model, path, mutants.unseen if number % 2 else mutants.operator)
    with npu_probe.capture(model, folder, overwrite=True, **options) as probe:
        token_layouts.run(layout, model, probe.step if in_steps else lambda: None)
    return folder


def reference_for(layout):
    return "batch" if layout in token_layouts.TRAINING else "right"


def faults_for(layout, faults=mutants.GROSS):
    phases = ("forward", "backward") if layout in token_layouts.TRAINING else ("forward",)
    return [name for name in faults if mutants.FAULTS[name].phase in phases]


def record_faulty(folder, layout, fault, site, dtype, **options):
    """None if the fault has changed nothing, as taking another sample's result does in a batch of one."""
    with mutants.fault_at(site, mutants.FAULTS[fault]) as sizes:
        record(folder, layout, dtype, **options)
    return folder if max(sizes, default=0) else None


def outcomes(target, reference, fault="healthy", site=""):
    """In both orders of the sides."""
    mutant = mutants.Mutant(None, fault, site)
    results = npu_probe.compare(target, reference), npu_probe.compare(reference, target)
    return {mutants.outcome(mutant, result) for result in results}, results[0]
