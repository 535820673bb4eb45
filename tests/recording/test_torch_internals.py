"""Pins the private torch behaviour that recording relies on, so that a new release fails here first."""

import sys

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from npu_probe.recording.shims import internals

aten = torch.ops.aten


def test_nodes_are_numbered_in_order_and_known_while_they_run():
    x, seen = torch.ones(1, requires_grad=True), []
    number = internals.next_node_number()
    y = x.sin()
    y.grad_fn.register_prehook(lambda _: seen.append(internals.node_number(internals.current_node())))
    y.backward()
    assert seen == [number]
    assert internals.current_node() is None
    assert isinstance(y.grad_fn.next_functions[0][0], internals.LEAF_NODE)


def test_engine_entry_takes_create_graph_fourth(monkeypatch):
    calls = []
    monkeypatch.setattr(
        *internals.ENGINE_ENTRY, lambda *args, **kwargs: calls.append((args[3], kwargs["accumulate_grad"])) or (x,)
    )
    x = torch.ones(1, requires_grad=True)
    x.sin().backward(retain_graph=True)
    torch.autograd.grad(x.sin(), x, create_graph=True, retain_graph=False)
    assert calls == [(False, True), (True, False)]


def test_storage_object_is_stable():
    x = torch.ones(4)
    assert id(x.untyped_storage()) == id(x[1:].untyped_storage())
    assert internals.view_base(x[1:]) is x


def test_schemas():
    assert internals.written_arguments(aten.native_batch_norm.default) == {"running_mean", "running_var"}
    assert internals.is_composite(aten.linear.default)
    assert not internals.is_composite(aten.mm.default)


def test_unobserved_hides_from_modes_and_autocast():
    x = torch.ones(2, 2, requires_grad=True)
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu", torch.bfloat16):
        assert internals.autocast_flags() == ("autocast:bfloat16",)
        with internals.unobserved():
            y = x @ x
    assert (counter.get_total_flops(), y.dtype, y.requires_grad) == (0, torch.float32, False)
    assert internals.autocast_flags() == ()


def test_dynamo_skips_a_hidden_frame_and_shows_that_it_is_on():
    seen = []

    @internals.hide_from_dynamo(callees_too=False)
    def hidden():
        seen.append((torch.compiler.is_compiling(), internals.is_traced_or_compiled()))

    previous = torch._C._dynamo.eval_frame.set_eval_frame(False)  # Dynamo on, for code that is compiled already
    try:
        hidden()
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(previous)
    assert seen == [(False, True)]
    assert internals.dynamo_callback() is None


def test_asking_for_dynamo_costs_none_no_reference():
    before = sys.getrefcount(None)
    assert not any(internals.is_traced_or_compiled() for _ in range(2000))
    assert sys.getrefcount(None) > before - 1000


def test_wrappers_are_recognised():
    inner = nn.ReLU()
    compiled = torch.compile(inner, backend="eager")
    assert internals.wrapped_module(compiled) is inner
    assert (internals.runs_compiled(compiled), internals.runs_compiled(inner)) == (True, False)


def test_hooks_of_a_parents_step_are_told_apart():
    class Derived(torch.optim.SGD):
        def step(self):
            super().step()

    parameters, seen = [nn.Parameter(torch.ones(1))], []
    torch.optim.SGD(parameters)
    optimizer = Derived(parameters)
    optimizer.register_step_pre_hook(lambda called, *_: seen.append(internals.is_inner_update(called)))
    optimizer.step()
    assert seen == [False, True]


def test_clipping_and_the_loss_scale_can_be_seen(monkeypatch):
    calls, parameter = [], nn.Parameter(torch.ones(1))
    monkeypatch.setattr(*internals.CLIPPING_ENTRIES[0], lambda parameters, *_: calls.append(list(parameters)))
    nn.utils.clip_grad_norm_([parameter], 1.0)
    assert calls == [[parameter]]
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(parameter)
    assert internals.loss_scale(scaler) == 4


def test_a_graph_tells_the_dtypes_of_its_gradients():
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.Linear(2, 2)(torch.ones(1, 2)).float().sum()
    assert set(internals.dtypes_in_graph([loss])) == {torch.float32, torch.bfloat16}
