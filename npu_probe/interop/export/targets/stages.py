"""A folder for each call of a fused kernel, with a .pt file for each port of each stage."""

from collections import Counter
from typing import Any

from npu_probe.errors import DumpError
from npu_probe.interop.export.output import MANIFEST, Names, Output, Steps, Use, safe_name, step_folder, uses_in
from npu_probe.interop.export.targets.pt import save
from npu_probe.storage import format as fmt
from npu_probe.storage.records import Content, Record

BOUNDARY_FOLDER = "__kernel_boundary__"


def write(steps: Steps, output: Output) -> None:
    for chosen in steps:
        # A filter that names a kernel stands for its stages too.
        records, wanted = list(output.run.records(chosen[0].step, chosen[0].rank)), {each.id for each in chosen}
        calls: dict[Record, list[Record]] = {}
        for record in records:
            owner = record.parent if {fmt.STAGE, fmt.KERNEL} <= {*record.flags} and record.parent else record
            if {fmt.STAGE, fmt.KERNEL} & {*record.flags} and wanted & {record.id, owner.id}:
                calls.setdefault(owner, []).append(record)
        names, counts = Names(), Counter[str]()
        for owner, members in calls.items():
            label = _label(owner)
            folder = f"{step_folder(owner)}/{names.new(f'{label}_{counts[label]}')}"
            counts[label] += 1
            _Call(owner, folder, output).write(members)
    if not output.files:
        raise DumpError(
            "The chosen records hold no stage. Record with `probe.kernel` or `probe.stage`, or use --to pt."
        )


def _label(record: Record) -> str:
    return str(record.line.arguments.get("name", record.module))


class _Call:
    """A kernel's, or a `with` block that stands alone."""

    def __init__(self, owner: Record, folder: str, output: Output) -> None:
        self._owner, self._folder, self._output = owner, folder, output
        self._names = Names(BOUNDARY_FOLDER)
        self._written: dict[Content, str | None] = {}  # the first file of each

    def write(self, members: list[Record]) -> None:
        owner, stages, boundary = self._owner, [], []
        for record in members:
            uses = list(uses_in([record]))
            if fmt.STAGE in record.flags:
                ports = self._ports(self._names.new(_label(record)), uses)
                stages.append({"name": _label(record), "op": record.op, "ports": ports})
            else:
                boundary = self._ports(
                    BOUNDARY_FOLDER, [use for use in uses if use.value.path.startswith(fmt.BOUNDARY)]
                )
        about = {"kernel": _label(owner), "record": owner.name, "rank": owner.rank, "step": owner.step}
        given = owner.line.arguments
        others = {path: each for path, each in given.items() if path.startswith(fmt.BOUNDARY)}
        graph = {"stages": stages, "tensors": given.get("tensors", []), "boundary": boundary, "arguments": others}
        self._output.write_json(f"{self._folder}/{MANIFEST}", about | {"source": owner.source} | graph)

    def _ports(self, stage: str, uses: list[Use]) -> list[dict[str, Any]]:
        ports, counts = [], Counter[str]()
        for use in uses:
            value, name = use.value, use.value.path.replace(fmt.BOUNDARY, "arg", stage == BOUNDARY_FOLDER)
            file = f"stages/{stage}/{use.side}_{counts[use.side]:02d}_{safe_name(name)}.pt"
            counts[use.side] += 1
            where = (
                {"file": file} if self._put(f"{self._folder}/{file}", use) else {"file": None, "reason": value.reason}
            )
            ports.append({"side": use.side, "name": name, "dtype": value.dtype, "shape": value.shape, **where})
        return ports

    def _put(self, file: str, use: Use) -> bool:
        content, output = use.value.content, self._output
        if content not in self._written:
            data = output.read(content)
            self._written[content] = None if data is None else file
            if data is not None:
                save(output, file, data, use.value)
        if (first := self._written[content]) is None:
            return False
        if first != file:
            output.link(file, first)
        output.list_uses([use], file, use.value.dtype)
        return True
