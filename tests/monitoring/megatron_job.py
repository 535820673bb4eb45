"""One rank's share of test_megatron.py: it trains each case with and without the monitor, and saves what it saw."""

import contextlib
import functools
import gc
import hashlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import npu_probe
from tests.monitoring import megatron_training as training
from tests.monitoring.megatron_cases import CASES, FAULTY_STEP, OVERFLOW_STEP, VICTIM, Setup
from tests.monitoring.ranks import collectives

QUANTITIES = ("local_grad", "grad", "exp_avg", "exp_avg_sq", "update", "param")


def plant(step, change):
    """On rank 0 alone, in the gradient of every micro-batch of a step."""

    def prepare(optimizer, parameters, clock):
        if dist.get_rank() == 0:
            parameters[VICTIM].register_hook(lambda grad: change(grad) if clock[0] == step else grad)

    return prepare


def last_element(value):
    return lambda grad: grad.flatten().index_fill(0, torch.tensor(grad.numel() - 1), value).view_as(grad)


def with_own_step(optimizer, *_):
    """A fork's `step` that calls neither `prepare_grads` nor the inner `step` that the instance has."""
    (member,) = optimizer.chained_optimizers

    def step():
        member._copy_model_grads_to_main_grads()
        norm = member.clip_grad_norm(member.config.clip_grad)
        type(member.optimizer).step(member.optimizer)
        member._copy_main_params_to_model_params()
        return True, norm, None

    optimizer.step = step


def with_unknown_layout(optimizer, *_):
    """A fork that keeps its masters under another name."""
    (member,) = optimizer.chained_optimizers
    masters = vars(member).pop("fp32_from_float16_groups")

    def with_masters(method, *args, **kwargs):
        member.fp32_from_float16_groups = masters
        result = method(*args, **kwargs)
        del member.fp32_from_float16_groups
        return result

    optimizer.step = functools.partial(with_masters, optimizer.step)
    optimizer.zero_grad = functools.partial(with_masters, optimizer.zero_grad)


def with_swapping(optimizer, *_):
    """Like MindSpeed's swap optimizer: masters and moments have memory only inside the inner `step`."""
    (member,) = optimizer.chained_optimizers
    inner, swapped = member.optimizer, {}
    update, copy_to_model = inner.step, member._copy_main_params_to_model_params

    def step():
        for tensor, content in swapped.items():
            tensor.untyped_storage().resize_(content.nbytes)
            tensor.copy_(content)
        update()
        copy_to_model()
        for master, state in inner.state.items():
            for tensor in (master, state["exp_avg"], state["exp_avg_sq"]):
                swapped[tensor] = tensor.clone()
                tensor.untyped_storage().resize_(0)

    inner.step, member._copy_main_params_to_model_params = step, lambda: None


PREPARED = {
    "fp16": plant(OVERFLOW_STEP, last_element(torch.inf)),
    "fp16_distributed": plant(OVERFLOW_STEP, last_element(torch.inf)),
    "nan": plant(FAULTY_STEP, last_element(torch.nan)),
    "spike": plant(FAULTY_STEP, lambda grad: grad * 1000),
    "own_step": with_own_step,
    "unknown_layout": with_unknown_layout,
    "swapping": with_swapping,
}
# As `model` and `optimizer`, where these are not the list of chunks and the optimizer.
GIVEN = {
    "fp32": lambda chunks, optimizer: (chunks[0], optimizer),
    "distributed": lambda chunks, optimizer: (chunks, [optimizer]),
    "bare": lambda chunks, optimizer: (chunks[0].module.module, optimizer),
}


def members_of(optimizer):
    return getattr(optimizer, "chained_optimizers", [optimizer])


def patchable(chunks, optimizer, parameters):
    """Every function and hook that the monitor could leave behind."""
    members = members_of(optimizer)
    buckets = [group for chunk in chunks for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups]
    owners = [optimizer, *members, *(member.optimizer for member in members), *buckets, *chunks]
    owners += [type(owner) for owner in owners]
    functions = [{name: id(each) for name, each in vars(owner).items() if callable(each)} for owner in owners]
    return functions, [list(parameter._post_accumulate_grad_hooks or ()) for parameter in parameters.values()]


def state_of(master, adam):
    """`update` is the step that a torch Adam takes."""
    state = adam.state[master]
    first, second = (1 - beta ** state["step"] for beta in adam.defaults["betas"])
    update = state["exp_avg"] / first / ((state["exp_avg_sq"] / second).sqrt() + adam.defaults["eps"])
    return {"exp_avg": state["exp_avg"], "exp_avg_sq": state["exp_avg_sq"], "update": update, "param": master}


def train(case, folder=None):
    torch.manual_seed(0)
    setup = CASES[case]
    chunks, optimizer, parameters = training.build(setup)
    clock, facts = [0], {"results": [], "tensors": {}, "members": len(members_of(optimizer))}
    if case in PREPARED:
        PREPARED[case](optimizer, parameters, clock)
    given = GIVEN[case](chunks, optimizer) if case in GIVEN else (chunks, optimizer)
    before, started = patchable(chunks, optimizer, parameters), collectives()
    with npu_probe.monitor(*given, folder, quantities=QUANTITIES) if folder else contextlib.nullcontext():
        facts["patched"] = patchable(chunks, optimizer, parameters) != before
        for step in range(setup.steps):
            clock[0] = step
            training.backward(chunks, optimizer, step)
            facts["results"].append(result := optimizer.step())
            if result[0] and setup.dtype != torch.float32 and not setup.distributed:
                for name, parameter in parameters.items():  # Megatron's own whole tensors
                    own = {"grad": parameter.main_param.grad, **state_of(parameter.main_param, optimizer.optimizer)}
                    facts["tensors"] |= {(step, name, key): each.detach().clone() for key, each in own.items()}
    facts["collectives"] = collectives() - started
    facts["restored"] = patchable(chunks, optimizer, parameters) == before
    moments = [each for m in members_of(optimizer) for state in m.state.values() for each in state.values()]
    held = [each for each in (*parameters.values(), *moments, torch.get_rng_state()) if each.untyped_storage().nbytes()]
    facts["bits"] = hashlib.sha256(b"".join(e.detach().flatten().view(torch.uint8).numpy() for e in held)).hexdigest()
    return facts


@functools.cache
def alone(layers, experts, tied, clip):
    """The undivided model on all of the data, with torch's clipping and Adam, and nothing of Megatron's optimizer."""
    setup, tensors = Setup(layers=layers, experts=experts, tied=tied), {}
    (model,) = training.bare_chunks(setup)
    names, parameters = zip(*(each for each in model.named_parameters() if each[1].requires_grad), strict=True)
    adam = torch.optim.AdamW(parameters, **training.ADAM)
    for step in range(setup.steps):
        losses = [training.token_losses(model, tokens).mean() for tokens in training.batches(step)]
        halves = [torch.autograd.grad(sum(losses[r::2]) / 2, parameters, materialize_grads=True) for r in range(2)]
        for name, parameter, first, second in zip(names, parameters, *halves, strict=True):
            parameter.grad = (first + second) / 2
            tensors |= {(step, name, "halves"): torch.stack([first, second])}
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, clip)
        adam.step()
        for name, parameter in zip(names, parameters, strict=True):
            own = {"grad": parameter.grad, **state_of(parameter, adam)}
            tensors |= {(step, name, key): each.detach().clone() for key, each in own.items()}
    return tensors


def stopped_by_megatron(folder):
    """With the default quantities. Both ranks meet the NaN, so that neither waits for the other."""
    chunks, optimizer, parameters = training.build(Setup(distributed=True, check=True))
    try:
        with npu_probe.monitor(chunks, optimizer, folder):
            training.backward(chunks, optimizer, 0)
            optimizer.step()
            parameters[VICTIM].register_hook(last_element(torch.nan))
            training.backward(chunks, optimizer, 1)
    except RuntimeError as error:
        return str(error)


def refusal_of_two(folder):
    (first, one, _), (second, other, _) = (training.build(Setup()) for _ in range(2))
    try:
        npu_probe.monitor(first + second, [one, other], folder)
    except npu_probe.ProbeError as error:
        return str(error)


def main(folder):
    training.start()
    gc.freeze()
    facts = {"stopped": stopped_by_megatron(folder / "stopped"), "two": refusal_of_two(folder / "two")}
    references = {name: alone(each.layers, each.experts, each.tied, each.clip) for name, each in CASES.items()}
    for name in CASES:
        facts[name] = {"alone": references[name], "plain": train(name), "monitored": train(name, folder / name)}
    torch.save(facts, folder / f"facts{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
