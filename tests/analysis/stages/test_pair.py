"""Which call and value of the reference stands for each of the target."""

import threading

import torch

from npu_probe.analysis.distance import Distances
from npu_probe.analysis.pair.records import pair_records
from tests.analysis.stages.support import X, backward, forward, module_call, net
from tests.cases.workloads import Fn


def paired(target, reference):
    return pair_records(target.records, reference.records, Distances())


def test_twins_pair_record_for_record(view):
    target, reference = view(*backward(net())), view(*backward(net()))
    pairs = paired(target, reference).pairs
    assert [pairs[record].reference for record in target.records] == reference.records
    assert all(pair.certain and all(map(all, pair.inputs + pair.outputs)) for pair in pairs.values())


def test_other_operators_inside_a_module_leave_its_edges_paired(view):
    target, reference = view(*forward(net(torch.tanh))), view(*forward(net(torch.sin)))
    pairing, middle = paired(target, reference), module_call(target, "middle")
    assert {record.parent for record in target.records if record not in pairing.pairs} == {middle}
    assert [record.op for record in pairing.reference_operators[middle]] == ["aten.sin.default"]
    assert not pairing.pairs[middle].same_operators and pairing.pairs[module_call(target, "last")].same_operators


def test_a_result_that_one_run_lacks_has_a_port_of_its_own(view):
    one, two = Fn(lambda _, x: x + 1), Fn(lambda _, x: (x + 1, x + 2))
    target, reference = view(one, lambda: one(X)), view(two, lambda: two(X))
    ports = paired(target, reference).pairs[module_call(target, "")].outputs
    assert [(a and a.path, b.path) for a, b in ports] == [("output", "output.0"), (None, "output.1")]


def test_a_warm_up_call_stays_alone(view):
    model = net()
    target, reference = view(model, lambda: (model(X + 1), model(X))), view(model, lambda: model(X))
    mine, theirs = (
        [r.root for r in side.records if r.kind == "module" and not r.parent] for side in (target, reference)
    )
    assert paired(target, reference).roots == {mine[1]: theirs[0]}


def test_requests_that_threads_serve_pair_by_their_inputs(view):
    model, batches = net(), [X + offset for offset in range(3)]

    def serve(order):
        for number in order:
            thread = threading.Thread(target=model, args=(batches[number],))
            thread.start()
            thread.join()
        model(X - 1)

    target, reference = (view(model, lambda order=order: serve(order), level="L0") for order in ([0, 1, 2], [2, 0, 1]))
    roots = [pair for pair in paired(target, reference).pairs.values() if not pair.target.parent]
    assert len(roots) == 4
    assert all(pair.target.inputs[0].fingerprint == pair.reference.inputs[0].fingerprint for pair in roots)
