"""Finds the calls of a model on tokens among a run's records."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from npu_probe.layouts.tokens.batches import Batch, batch_of, token_ids
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Record, Value


@dataclass
class ModelCall:
    """One call of a model on tokens, with the records of its modules in every phase."""

    root: Record
    ids: Value
    batch: Batch | None  # None if the dump lacks its ids
    records: list[Record]

    @property
    def has_labels(self) -> bool:
        return any(word in value.path for value in self.root.inputs for word in ("label", "target"))


def model_calls(records: Sequence[Record]) -> list[ModelCall]:
    """Those of the first model that is given tokens. Empty if one of them is not, or an update lies between them."""
    inside: dict[tuple[int, int | None], list[Record]] = defaultdict(list)
    roots: list[Record] = []
    is_updated = False
    for record in records:
        line, origin = record.line, record.forward or record
        is_updated |= line.phase == "optimizer"
        if line.kind == "module" and line.phase != "optimizer" and fmt.KERNEL not in line.flags:
            inside[origin.step, origin.line.root].append(record)
            if record.parent is None and line.phase == "forward" and not {"recomputed", fmt.STAGE} & {*line.flags}:
                if is_updated:
                    return []
                roots.append(record)
    found: list[ModelCall] = []
    for root in roots:
        own = inside[root.step, root.root]
        forward = [record for record in own if record.phase == "forward" and record is not root]
        if found and root.module != found[0].root.module:
            if _is_head(root, forward):
                found[-1].records = sorted(
                    found[-1].records + own, key=lambda each: (each.phase != "forward", _end(each, root))
                )
            continue
        ids = None if any(fmt.GRAPH in record.line.flags for record in own) else token_ids(root, forward)
        if ids is not None:
            found.append(ModelCall(root, ids, batch_of(root, forward, ids), own))
        elif found:
            return []
    return found


def _is_head(root: Record, inside: list[Record]) -> bool:
    """Whether it computes logits or scores from the model's result, as serving engines do in a call of their own."""
    given = [value for value in root.inputs if value.role == "activation" and value.dtype.endswith(("16", "32"))]
    if not given or given[0].dtype.startswith("int") or not given[0].shape:
        return False
    widens = any(value.shape[-1:] > given[0].shape[-1:] for value in root.outputs)
    return widens or any(value.role == "parameter" for record in (root, *inside) for value in record.inputs)


def _end(record: Record, head: Record) -> bool:
    """Whether it belongs at the end of its phase: the head comes last in forward, and first in backward."""
    return ((record.forward or record).root == head.root) == (record.phase == "forward")
