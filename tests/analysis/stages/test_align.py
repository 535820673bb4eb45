"""The alignment passes, which make views and leave the reader's records alone."""

import copy

import torch

from npu_probe.analysis.align.levels import at_shared_level, with_updates
from npu_probe.analysis.align.order import in_causal_order
from npu_probe.analysis.align.passes import align_runs
from npu_probe.analysis.calls import is_update
from tests.analysis.stages.support import X, backward, forward, net
from tests.cases.workloads import Fn


def state(records):
    return [(copy.copy(r.line), r.module, r.parent, r.forward, list(r.inputs), list(r.outputs)) for r in records]


def test_two_levels_come_down_to_what_both_hold(view):
    mix, modules, operators = (view(*forward(net()), level=level) for level in ("mix", "L0", "L1"))
    assert {record.kind for record in at_shared_level(mix, modules)[0].records} == {"module"}
    narrowed = at_shared_level(operators, mix)[1].records
    assert [record.name for record in narrowed] == [record.name for record in operators.records]
    assert not any(record.parent for record in narrowed)


def test_passes_edit_no_record_of_the_reader(view):
    target, reference = view(*backward(net()), level="mix"), view(*backward(net()), level="L1")
    before = state(target.records), state(reference.records)
    align_runs(target, reference)
    assert (state(target.records), state(reference.records)) == before


def test_l1_gets_a_record_of_each_update(view):
    model, run = backward(net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    recorded = view(model, lambda: (run(), optimizer.step()), level="L1")
    assert not any(map(is_update, recorded.records))
    (update,) = filter(is_update, with_updates(recorded).records)
    names = [name for name, _ in model.named_parameters()]
    assert [value.path for value in update.outputs] == names
    assert [value.path for value in update.inputs if value.role == "gradient"] == [f"{name}.grad" for name in names]


def test_backward_calls_come_in_the_order_of_their_gradients_and_before_their_parent(view):
    inner = net()
    model = Fn(lambda self, x: self.inner(x), inner=inner)
    recorded = view(model, lambda: model(X.clone().requires_grad_()).sum().backward(), level="L0")
    order = [record.module for record in in_causal_order(recorded).records if record.phase == "backward"]
    assert order == ["inner.last", "inner.middle", "inner.first", "inner", ""]
