"""One torchrun job that records every dump which test_deepspeed.py reads. Usage: deepspeed_job.py FOLDER [CASE...]"""

import contextlib
import gc
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import npu_probe
from tests.monitoring.deepspeed_training import MICRO_BATCHES, Model, adam, initialize, start, train_step, zero
from tests.monitoring.ranks import collectives

STEPS, OVERFLOW_STEP = 4, 1
SPIKE_STEP, NAN_STEP, SPIKED, POISONED = 10, 13, "down.weight", "up.bias"

BF16 = {"bf16": {"enabled": True}}
IMMEDIATE = {"bf16": {"enabled": True, "immediate_grad_update": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
# `up` and `down` are gathered for each use, and the smaller parameters are persistent.
SUB_GROUPS = {"sub_group_size": 100, "stage3_param_persistence_threshold": 80}


class Case(NamedTuple):
    wrapper: str  # the class that DeepSpeed is expected to pick
    config: dict
    given: tuple[str, str | None] = ("engine", "wrapper")  # as `model` and `optimizer`
    optimizer: str = "torch"
    overflows: bool = False
    clipping: float = 0.25


ZERO, ZERO_3, UNFUSED = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "FP16_UnfusedOptimizer"
CASES = {
    "fp32": Case("AdamW", {}, ("module", "torch")),
    "autocast": Case("AdamW", AUTOCAST, overflows=True),
    "bf16": Case(UNFUSED, BF16, ("engine", None)),
    "fp16": Case(UNFUSED, FP16, overflows=True),
    "fp16-flat": Case("FP16_Optimizer", FP16, optimizer="flat", overflows=True),
    "bf16-optimizer": Case("BF16_Optimizer", zero(1) | FP32_SUMS | BF16, overflows=True),
    "bf16-immediate": Case("BF16_Optimizer", zero(1) | FP32_SUMS | IMMEDIATE, ("module", "torch")),
    "zero1": Case(ZERO, zero(1, parameter_alignment=True) | BF16, ("module", "wrapper")),
    "zero1-fp32": Case(ZERO, zero(1), clipping=0),
    "zero2": Case(ZERO, zero(2) | BF16 | FP32_SUMS, ("module", "engine")),
    "zero2-round-robin": Case(ZERO, zero(2, round_robin_gradients=True) | BF16),
    "zero2-fp16": Case(ZERO, zero(2) | FP16, overflows=True),
    "zero2-autocast": Case(ZERO, zero(2) | AUTOCAST, clipping=0),
    "zero2-offload": Case(ZERO, zero(2, **OFFLOAD) | FP16, overflows=True),
    "zero3": Case(ZERO_3, zero(3, **SUB_GROUPS) | BF16, ("module", "torch")),
    "zero3-fp16": Case(ZERO_3, zero(3, **SUB_GROUPS) | FP16, overflows=True),
    "zero3-offload": Case(ZERO_3, zero(3, **SUB_GROUPS, **OFFLOAD) | FP16, overflows=True),
}
# These compile DeepSpeed's kernels for minutes, and so run only when they are named.
COMPILED = {
    "fused-adam": Case("FP16_Optimizer", BF16, optimizer="FusedAdam"),
    "zero2-cpu-adam": Case(ZERO, zero(2, **OFFLOAD) | BF16, optimizer="DeepSpeedCPUAdam"),
    "zero3-cpu-adam": Case(
        ZERO_3, zero(3, **SUB_GROUPS, **OFFLOAD) | FP16, optimizer="DeepSpeedCPUAdam", overflows=True
    ),
}
ALERTED = ("fp32", "zero2", "zero3")
UNKNOWN = ("fp16", "zero3")


class Flat(torch.optim.AdamW):
    """Stands in for FusedAdam, for which the engine picks its wrapper with flat masters."""


def build(case):
    gc.freeze()  # each `initialize` collects many times
    torch.manual_seed(0)
    model = Model()
    kinds = {"torch": torch.optim.AdamW, "flat": Flat}
    optimizer = adam(model, kinds.get(case.optimizer) or getattr(deepspeed.ops.adam, case.optimizer))
    engine = initialize(model, optimizer, case.config | {"gradient_clipping": case.clipping})
    assert type(engine.optimizer).__name__ == case.wrapper, type(engine.optimizer)
    return engine, {"engine": engine, "module": model, "wrapper": engine.optimizer, "torch": optimizer, None: None}


def loss_scale(engine):
    scaler = engine.torch_autocast_z0_gradscaler or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return scaler.get_scale() if scaler else getattr(engine.optimizer, "loss_scale", None) or 1


def shape_gradients(engine, factors):
    """Rounds each gradient so coarsely that even bf16 reduces it exactly, and returns the log of what it passed on.

    `factors` apply to a step's first micro-batch.
    """
    log = []
    for name, parameter in engine.module.named_parameters():

        def hook(grad, name=name):
            step, scale = engine.global_steps, loss_scale(engine)
            factor = factors.get((step, name), 1) if engine.micro_steps % MICRO_BATCHES == 0 else 1
            rounded = (grad.float() / scale * 256).round().clamp(-64, 64) / 256 * factor
            log.append((step, name, rounded))
            return (rounded * scale).to(grad.dtype)

        if parameter.requires_grad:
            parameter.register_hook(hook)
    return log


def installed(engine):
    owners = (engine, engine.optimizer, engine.basic_optimizer)
    methods = [{name for name, value in vars(owner).items() if hasattr(value, "__func__")} for owner in owners]
    hooks = [(p._backward_hooks, p._post_accumulate_grad_hooks) for p in engine.module.parameters()]
    return methods, [[list(kind or ()) for kind in pair] for pair in hooks]


def bits(engine):
    tensors = [getattr(p, "ds_tensor", p) for p in engine.module.parameters()]
    for master, state in engine.basic_optimizer.state.items():
        tensors += [master, state["exp_avg"], state["exp_avg_sq"]]
    return [tensor.detach().reshape(-1).view(torch.uint8).tolist() for tensor in tensors]


def run(case, path=None, steps=STEPS, factors=None, known=True, **options):
    engine, objects = build(case)
    if not known:
        engine.optimizer.__class__ = type("Homemade", (type(engine.optimizer),), {})
    if factors is None:
        factors = {(OVERFLOW_STEP, POISONED): torch.nan} if case.overflows and dist.get_rank() == 1 else {}
    log = shape_gradients(engine, factors)
    before, count, losses, scales = installed(engine), collectives(), [], []
    given = [objects[name] for name in case.given]
    with npu_probe.monitor(*given, folder / path, **options) if path else contextlib.nullcontext():
        for step in range(steps):
            scales.append(loss_scale(engine))
            # Without ZeRO, DeepSpeed 0.20.3 divides by its fp16 loss scale but never multiplies the loss by it.
            losses += train_step(engine, step, scales[-1] if case.wrapper.startswith("FP16") else 1)
    return {
        "gradients": log,
        "scales": scales,
        "bits": (losses, bits(engine), torch.get_rng_state().tolist()),
        "collectives": collectives() - count,
        "installed": (before, installed(engine)),
        "whole": whole_tensors(engine) if "zero_optimization" in case.config and known and steps > 1 and path else {},
    }


def whole_tensors(engine):
    """As DeepSpeed itself gathers them."""
    gather, found = deepspeed.utils, {}
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):  # ZeRO links them when only one group has its state
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            found[name, "param"] = gather.safe_get_full_fp32_param(parameter)
            for moment in ("exp_avg", "exp_avg_sq"):
                found[name, moment] = gather.safe_get_full_optimizer_state(parameter, moment)
    return {key: tensor.detach() for key, tensor in found.items()}


def layers():
    torch.manual_seed(0)
    return [nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5), nn.Linear(5, 4)]


def batches():
    return [(batch, batch.flip(1)) for batch in torch.linspace(-1, 2, MICRO_BATCHES * 64).view(-1, 16, 4)]


def run_pipeline():
    model = deepspeed.PipelineModule(layers(), num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
    engine = initialize(model, torch.optim.AdamW(model.parameters()), {"gradient_clipping": 0})
    with npu_probe.monitor(engine, None, folder / "pipeline"):
        engine.train_batch(iter(batches()))


def run_two_engines():
    """Also saves and loads a checkpoint, which must not take the monitor's patches along."""
    engines = [build(CASES["zero2"])[0] for _ in range(2)]
    with npu_probe.monitor(engines, [engine.optimizer for engine in engines], folder / "two"):
        for step in range(2):
            for engine in engines:
                train_step(engine, step)
            if step == 0:
                engines[0].save_checkpoint(folder / "checkpoint")
                engines[0].load_checkpoint(folder / "checkpoint")


def run_after_destroyed_engine():
    """As a trainer does that is run twice: one module has had two engines."""
    old, objects = build(CASES["zero2"])
    old.destroy()
    engine = initialize(objects["module"], adam(objects["module"]), CASES["zero2"].config)
    with npu_probe.monitor(engine.module, None, folder / "again"):
        train_step(engine, 0)


def refusal_without_engine():
    engine, _ = build(CASES["zero2"])
    gc.freeze()
    try:
        npu_probe.monitor(engine.module, engine.optimizer, folder / "hidden")
    except npu_probe.ProbeError as error:
        return str(error)


if __name__ == "__main__":
    import deepspeed

    start()
    # DeepSpeed refuses fp16 on a processor that lacks instructions for it, though torch computes it anywhere.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.runtime.engine.FusedAdam = (deepspeed.runtime.engine.FusedAdam, Flat)
    folder, facts = Path(sys.argv[1]), {}
    quantities = ["grad", "local_grad", "param", "exp_avg", "exp_avg_sq", "update"]
    for name in sys.argv[2:] or CASES:
        case = (CASES | COMPILED)[name]
        facts[name] = {"off": run(case), "on": run(case, name, quantities=quantities)}
        if name in ALERTED:
            planted = {(SPIKE_STEP, SPIKED): 1024, (NAN_STEP, POISONED): torch.nan} if dist.get_rank() == 1 else {}
            run(case, f"{name}-alerts", NAN_STEP + 1, planted, quantities=["grad"])
        if name == "zero2":
            planted = {(0, POISONED): torch.nan} if dist.get_rank() == 1 else {}
            run(case, "zero2-local", 1, planted, quantities=["grad", "local_grad"])
        if name in UNKNOWN:
            run(case, f"{name}-unknown", known=False)
    run_two_engines()
    run_after_destroyed_engine()
    facts["hidden"] = refusal_without_engine()
    run_pipeline()  # last, since DeepSpeed keeps its arrangement of ranks for the process
    torch.save(facts, folder / f"facts{dist.get_rank()}.pt")
    dist.destroy_process_group()
