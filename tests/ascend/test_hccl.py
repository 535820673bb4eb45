"""The collectives that torch_npu starts on its backend directly, on two ranks, with gloo's class in HCCL's place."""

import pytest

import npu_probe
from tests.support import find, only, run_script

SCRIPT = """
import os, sys, types
import torch, torch.distributed as dist, npu_probe

Backend = dist.ProcessGroupGloo


def all_gather_into_tensor_uneven(self, output, input, output_split_sizes=(), opts=None):
    return self.alltoall_base(output, input.repeat(2), output_split_sizes, [len(input)] * 2)


def reduce_scatter_tensor_uneven(self, output, input, input_split_sizes=(), opts=None):
    total = input.clone()
    work = self.allreduce([total])
    work.wait()
    output.numpy()[:] = total.split(input_split_sizes)[self.rank()] * gain
    return work


def batch_isend_irecv(self, kinds, tensors, peers):
    works = {kind: getattr(self, kind[1:])([tensor], peer, 0) for kind, tensor, peer in zip(kinds, tensors, peers)}
    works["isend"].wait()
    return works["irecv"]


for method in (all_gather_into_tensor_uneven, reduce_scatter_tensor_uneven, batch_isend_irecv):
    setattr(Backend, method.__name__, method)
sys.modules["torch_npu"] = types.ModuleType("torch_npu")
sys.modules["torch_npu._C"] = types.SimpleNamespace(_distributed_c10d=types.SimpleNamespace(ProcessGroupHCCL=Backend))

child = os.fork()
rank = int(child == 0)
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
backend, options = dist.group.WORLD._get_backend(torch.device("cpu")), dist.distributed_c10d.ReduceScatterOptions()
for name, gain in (("healthy", 1), ("again", 1), ("faulty", 2), ("crossed", 1)):
    with npu_probe.capture(name):
        whole, part, other = torch.empty(3), torch.empty(rank + 1), torch.empty(2 - rank)
        backend.all_gather_into_tensor_uneven(whole, torch.full((rank + 1,), rank + 1.0), [1, 2]).wait()
        if name == "crossed" and rank:
            dist.all_reduce(whole.clone())
            part.fill_(4)
        else:
            backend.reduce_scatter_tensor_uneven(part, whole, [1, 2], options).wait()
        backend.batch_isend_irecv(["irecv", "isend"], [other, part], [1 - rank] * 2).wait()
        other.sum()
dist.destroy_process_group()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hccl")
    run_script(folder, SCRIPT, GLOO_SOCKET_IFNAME="lo")
    return folder


@pytest.mark.slow
def test_each_has_one_record_with_its_group_and_its_result(folder):
    run = npu_probe.load(folder / "healthy")
    assert run.complete and not run.warnings
    for rank, sums in enumerate(([5, 2, 8], [5, 8, 2])):
        gather, scatter, transfers = records = find(run, "hccl.", rank=rank)
        assert [each.outputs[0].mean * each.outputs[0].shape[0] for each in records] == pytest.approx(sums)
        assert [(each.collective.sequence, each.collective.ranks) for each in records[:2]] == [(0, (0, 1)), (1, (0, 1))]
        assert scatter.arguments["reduce_op"] == "sum" and scatter.inputs[1].producer == gather.name
        assert only(run, "aten.sum", rank=rank).inputs[0].producer == transfers.name


@pytest.mark.slow
def test_a_healthy_pair_passes_and_a_wrong_sum_is_blamed_on_its_collective(folder):
    assert npu_probe.compare(folder / "again", folder / "healthy").verdict == "identical"
    culprit = npu_probe.compare(folder / "faulty", folder / "healthy").culprits[0]
    assert culprit.op == "hccl.reduce_scatter_tensor_uneven.default"


@pytest.mark.slow
def test_ranks_differ_by_their_collectives_and_not_by_the_sizes_of_their_parts(folder):
    def said(name):
        command = ["from npu_probe.cli import main; main()", "ranks", folder / name]
        return " ".join(run_script(folder, *command, check=False).stdout.split())

    assert said("healthy").startswith("CLEAN")
    assert "by sum on rank 1, and reduce_scatter_tensor_uneven of 3 float32 by sum on rank 0" in said("crossed")
