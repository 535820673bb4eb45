"""What an operator does with its arguments, worked out once from its schema."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_probe.ascend import operators
from npu_probe.numerics.operators import allocates
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.python_kernels import PythonKernel
from npu_probe.recording.sources.indexed_writes import READERS
from npu_probe.short_path import share, with_shared_slots

_ALLOCATORS = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_SIMPLE = {"mm", "addmm", "bmm", "cat", "mean", "sum", "embedding", "_softmax", "_to_copy"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # their schemas hide it from autograd
_RESIZERS = {"resize_", "resize_as_"}
# They take only the shape, dtype or device of their first argument.
_SHAPE_READERS = {
    *_ALLOCATORS,
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_zeros", "new_ones", "new_full", "is_same_size", "is_pinned", "record_stream"),
}
# They replace their first argument without reading it.
_OVERWRITERS = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
}
# Their results are often handed to a hand-written kernel, which adds to them or works in place.
_BUFFER_MAKERS = {"zeros", "zeros_like", "new_zeros", "zero_", "full", "full_like", "new_full", "fill_", "clone"}
# Results that are scratch space, or that a kernel fills only in part.
_UNDEFINED_RESULTS = {
    "mkldnn_rnn_layer": (3,),
    "_cudnn_rnn": (3,),
    "cudnn_batch_norm": (3,),
    "_ctc_loss": (1,),
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "_scaled_dot_product_flash_attention": (6, 7, 8),
    "_scaled_dot_product_efficient_attention": (1, 2, 3),
    "_scaled_dot_product_cudnn_attention": (6, 7, 8),
}
_IGNORED_NAMESPACES = {"profiler", "prim", "npu_probe"}
_IGNORED_NAMES = {"save_npugraph_tensor", "print_npugraph_tensor", "sym_size", "sym_stride", "sym_numel"}

_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"}
_BUILT_IN_NAMESPACES = {"aten", "prims", "fsdp", "inductor", *_COLLECTIVE_NAMESPACES}
_TRANSFERS = {"send", "recv_", "recv_any_source_", "isend", "irecv", "batch_p2p_ops"}
# No c10d schema declares a write. All but these write their first argument.
_C10D_READERS = {"send", "barrier", "monitored_barrier_"}
_C10D_IN_PLACE = {"allreduce_", "allreduce_coalesced_", "reduce_"}

# Here torch picks another formula under any dispatch mode, before the mode is asked.
OTHER_FORMULA_NODES = {"ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"}
_OTHER_FORMULA_OPS = {"_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_svdvals", "linalg_eigvalsh"}


class BackendMethod:
    """A collective that is no operator, in the form of one. It writes `output`, and `start` makes the real call."""

    def __init__(self, name: str, is_transfer: bool) -> None:
        self.name = name
        self.is_transfer = is_transfer

    def __call__(self, *, start: Callable[[], Any], **_: Any) -> Any:
        return start()


@with_shared_slots
class OpFacts:
    """The defaults fit any callable, such as a higher-order operator, which has no schema."""

    __slots__ = (
        "allocates", "argument_names", "collective", "flags", "glanced", "ignored", "is_custom", "is_functional",
        "is_plain", "is_simple", "is_transfer", "is_view", "kept_results", "kernel", "makes_buffer", "name", "op",
        "overwritten", "python_kernel", "resizes", "tracks_versions", "undefined_results", "unfilled", "waits",
        "writes_part", "written",
    )  # fmt: skip

    def __init__(self, op: Any) -> None:
        self.kernel = internals.kernel_of(op)
        self.is_simple = False  # for ordinary real tensors, it never conjugates or negates lazily
        self.op = op  # keeps `id(op)` ours
        self.name = f"higher_order.{getattr(op, '__name__', type(op).__name__)}"
        self.argument_names: tuple[str, ...] = ()
        self.written: frozenset[str] = frozenset()
        self.overwritten: frozenset[str] = frozenset()  # written without being read
        self.glanced: frozenset[str] = frozenset()  # referred to, but not read as a whole
        self.undefined_results: tuple[int, ...] = ()
        self.unfilled: operators.Unfilled | None = None  # where the arguments decide which results are undefined
        self.flags: tuple[str, ...] = ()
        self.ignored = self.is_view = self.allocates = self.resizes = self.tracks_versions = False
        self.makes_buffer = False
        self.writes_part: str | None = None  # for an indexed write, its name without the namespace
        self.is_custom = True  # not ATen's, so its schema may leave out a write
        self.python_kernel: PythonKernel | None = None  # if the operators inside it get records too
        self.collective: str | None = None  # its name without the namespace
        self.is_functional = self.is_transfer = self.waits = False
        self.kept_results: int | None = None  # the results after these are arguments, handed back
        if isinstance(op, internals.OpOverload):
            self._read_schema(op)
            self._read_distributed(*internals.schema_of(op).name.split("::"))
            if op.namespace in operators.NAMESPACES:
                self._read_ascend(*self.name.split(".")[1:])
        elif isinstance(op, BackendMethod):
            self.name, self.collective, self.is_transfer = f"hccl.{op.name}.default", op.name, op.is_transfer
            self.written = self.overwritten = frozenset({"output"})
            self.is_custom = False
        # It only reads its arguments, and returns new tensors or views.
        self.is_plain = not (
            self.is_custom
            or self.ignored
            or self.collective
            or self.written
            or self.allocates
            or self.resizes
            or self.undefined_results
            or "intrusive" in self.flags
        )

    def by_name(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.argument_names, args, strict=False)) | kwargs

    def _read_ascend(self, name: str, overload: str) -> None:
        if allocates(self.name):
            self.allocates, self.written, self.glanced = True, frozenset(), frozenset(self.argument_names)
            return
        updated, filled, scratch = operators.undeclared_writes(name, overload, self.argument_names)
        self.written |= updated | filled
        self.overwritten |= filled | scratch
        self.unfilled = operators.UNFILLED.get(name)

    def _read_distributed(self, namespace: str, name: str) -> None:
        if (namespace, name) == ("fsdp", "all_gather_copy_in"):  # it fills this rank's slice of an empty buffer
            self.overwritten, self.kept_results = frozenset({"all_gather_output"}), 1
        if namespace not in _COLLECTIVE_NAMESPACES:
            return
        self.is_custom, self.waits = False, name == "wait_tensor"
        self.ignored = self.waits or name == "_wrap_tensor_autograd"
        if not {"process_group", "group_name"} & {*self.argument_names}:
            return
        self.collective, self.is_functional, self.is_transfer = name, namespace != "c10d", name in _TRANSFERS
        self.is_view = False
        if name == "irecv" or not (self.is_functional or name in _C10D_READERS):
            self.written = frozenset(self.argument_names[:1])
            self.overwritten = frozenset() if name in _C10D_IN_PLACE else self.written

    def _read_schema(self, op: internals.OpOverload) -> None:
        schema = internals.schema_of(op)
        namespace, _, name = schema.name.partition("::")
        self.name = str(op)
        self.argument_names = tuple(argument.name for argument in schema.arguments)
        first = frozenset(self.argument_names[:1])
        self.ignored = namespace in _IGNORED_NAMESPACES or name in _IGNORED_NAMES
        self.is_custom = namespace != "aten"
        if namespace not in _BUILT_IN_NAMESPACES and not self.ignored:
            self.python_kernel = PythonKernel.of(op)
        if namespace not in ("aten", "npu"):
            name = ""  # a user's operator may be called anything
        self.allocates = name in _ALLOCATORS
        self.resizes = name in _RESIZERS
        self.makes_buffer = name in _BUFFER_MAKERS
        self.is_view = op.is_view or name in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags
        self.writes_part = name if name in READERS else None
        self.undefined_results = _UNDEFINED_RESULTS.get(name, ())
        if not self.is_view:
            self.written = frozenset(internals.written_arguments(op))
        outs = {argument.name for argument in schema.arguments if argument.is_out}
        self.overwritten = self.written & (outs | (first if name in _OVERWRITERS else set()))
        if self.is_view:
            self.glanced = frozenset(self.argument_names)
        elif self.writes_part or name in _SHAPE_READERS:
            self.glanced = first
        if self.written:
            self.tracks_versions = name.startswith("_foreach_")
        else:
            self.tracks_versions = not self.is_view and internals.is_composite(op)
        known_simple = self.is_view or torch.Tag.pointwise in op.tags or name in _SIMPLE
        self.is_simple = bool(name) and known_simple and not self.tracks_versions and not internals.is_composite(op)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.flags += ("random",)
        if name in _OTHER_FORMULA_OPS:
            self.flags += ("intrusive",)


_facts: dict[int, OpFacts] = {}  # by `id`, because an operator's own hash is a Python method
share(known_facts=_facts, OTHER_FORMULA_NODES=OTHER_FORMULA_NODES)


def facts_of(op: Any) -> OpFacts:
    facts = _facts.get(id(op))
    if facts is None:
        facts = _facts[id(op)] = OpFacts(op)
    return facts
