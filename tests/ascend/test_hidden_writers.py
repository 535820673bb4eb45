"""Operators whose schemas declare no write, and kernels that the dispatcher does not see, on the stand-in device."""

import json
import re

import pytest

from npu_probe.ascend import operators
from npu_probe.numerics.operators import only_moves
from tests.ascend import hidden_writers
from tests.ascend.real_torchair import wheel
from tests.support import run_script

ATTENTION = ["kernel", "npu.npu_fused_infer_attention_score.out"]
ROTATION = ["kernel", "npu.npu_apply_rotary_pos_emb.default"]
TOP_K = ["kernel", "atb._npu_group_topk.default"]
FILL = ["kernel", "engine.fill.default"]
UNLISTED = ["kernel", "engine.unlisted.default"]
MODULE, CALLER, ALLOCATION = ["kernel", "Fn"], ["", "Net"], "aten.empty.memory_format"
# The culprit at mix, L1 and L0. L1 has no record of a bare kernel, and L0 none of an allocation.
# What a bare kernel does to a buffer from its caller cannot be told from what one did to it before the call.
CULPRITS = {
    "out_list": (ATTENTION, ATTENTION, MODULE),
    "out_list_of_the_caller": (ATTENTION, ATTENTION, CALLER),
    "updated_and_returned": (ROTATION, ROTATION, MODULE),
    "updated": (TOP_K, TOP_K, MODULE),
    "updated_by_an_unlisted_operator": (UNLISTED, UNLISTED, MODULE),
    "declared_buffer": (FILL, FILL, MODULE),
    "kernel_fills": (MODULE, ["kernel", ALLOCATION], MODULE),
    "kernel_fills_for_the_caller": (CALLER, ["", ALLOCATION], CALLER),
    "kernel_fills_a_temporary": (MODULE, ["kernel", ALLOCATION], MODULE),
    "kernel_updates": (MODULE, ["down", "aten.addmm.default"], MODULE),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    script = f"import runpy; runpy.run_module({hidden_writers.__name__!r}, run_name='__main__')"
    return json.loads(run_script(tmp_path_factory.mktemp("writers"), script).stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("level", hidden_writers.LEVELS)
@pytest.mark.parametrize("kernel", [each.__name__ for each in hidden_writers.KERNELS])
@pytest.mark.xdist_group("writers")
def test_a_healthy_pair_passes_and_a_faulty_one_is_blamed_where_it_is(outcomes, kernel, level):
    verdict, culprits = outcomes[f"{kernel} {level}"]
    assert verdict in ("identical", "rounding")
    assert culprits == [CULPRITS[kernel][hidden_writers.LEVELS.index(level)]]


@pytest.mark.slow
def test_the_table_fits_the_schemas_of_the_wheel():
    library = (wheel() / "torch_npu/lib/libtorch_npu.so").read_bytes()
    writes = {}
    for found in re.finditer(rb"\0(npu_\w+)(?:\.(out))?(\([^\0]*\) -> )", library):
        name, overload, signature = (each.decode() for each in found.groups(b""))
        arguments = re.findall(r"(\w+)(?:=[^,]*)?(?:,|\) ->)", signature)
        writes[name, overload] = operators.undeclared_writes(name, overload, arguments), signature
    lists = [each for each, signature in writes.values() if "Tensor[] out)" in signature]
    assert len(lists) >= 8 and all(each.updated | each.filled == {"out"} for each in lists)
    caches = ("npu_kv_rmsnorm_rope_cache", "npu_mla_prolog", "npu_mla_prolog_v2", "npu_rope_quant_kvcache")
    for name in (*caches, "npu_dequant_rope_quant_kvcache", "npu_apply_rotary_pos_emb"):
        assert len(writes[name, ""][0].updated) == 2
    reads_out, signature = writes["npu_sparse_flash_attention_grad", ""]
    assert "Tensor out," in signature and not any(reads_out)
    assert all((name, "") in writes for name in operators.UNFILLED)


def test_the_vendors_casts_and_allocations_compute_nothing():
    assert only_moves("npu._npu_dtype_cast_backward.default") and only_moves("npu.empty_with_format.default")
