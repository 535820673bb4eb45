"""Finds the group of a collective, its number in that group, and what it reads and writes on this rank."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from npu_probe.recording.shims import distributed
from npu_probe.recording.sources.op_facts import OpFacts
from npu_probe.storage.format import Collective

UNKNOWN_REDUCTION = "This torch does not tell which reduction a collective does, so that is not compared between ranks."
_NOTHING: frozenset[str] = frozenset()


class Launch(NamedTuple):
    collective: Collective
    arguments: dict[str, Any]  # by name, as they go into the record
    overwritten: frozenset[str]  # written without being read
    has_result: bool  # a reduce leaves scratch values on all ranks but its root
    blocks: bool  # the caller asked for no handle


class Collectives:
    """The backend's own counter also runs while we do not look. Ours stands in where it has none."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._counts: Counter[str] = Counter()
        self._gloo_transfers: Counter[str] = Counter()  # gloo counts them too, but only on the two ranks involved

    def begin(self, facts: OpFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
        arguments = facts.by_name(args, kwargs)
        group = distributed.process_group(arguments.pop("group_name" if facts.is_functional else "process_group"))
        arguments.pop("start", None)  # of a `BackendMethod`
        if not isinstance(arguments.get("reduce_op", ""), str):
            arguments["reduce_op"] = distributed.reduction_name(arguments["reduce_op"])
            if arguments["reduce_op"] is None:
                self._note(UNKNOWN_REDUCTION)
        is_root = arguments.get("root_rank", arguments.get("src")) == group.rank()
        overwritten = facts.overwritten
        if facts.collective == "broadcast_":
            overwritten = _NOTHING if is_root else facts.written
        elif facts.collective in ("barrier", "monitored_barrier_"):
            del arguments["tensor"]  # it only names the device
        has_result = is_root or facts.collective != "reduce_"
        blocks = arguments.get("async_op") is False or facts.collective == "shard_dim_alltoall"
        return Launch(self._number(facts, group, arguments), arguments, overwritten, has_result, blocks)

    def _number(self, facts: OpFacts, group: Any, arguments: dict[str, Any]) -> Collective:
        name, ranks = group.group_name, tuple(dist.get_process_group_ranks(group))
        if facts.is_transfer:
            if dist.get_backend(group) == "gloo":
                self._gloo_transfers[name] += len(arguments.get("tensors", [None]))
            me = ranks[group.rank()]
            if "dst" in arguments or "src" in arguments:
                ranks = (me, ranks[arguments["dst"]]) if "dst" in arguments else (ranks[arguments["src"]], me)
                name = f"{name}:{ranks[0]}->{ranks[1]}"
            else:
                name = f"{name}:any->{me}"
        elif (count := distributed.backend_count(group)) is not None:
            return Collective(name, count - self._gloo_transfers[name], ranks)
        self._counts[name] += 1
        return Collective(name, self._counts[name] - 1, ranks)
