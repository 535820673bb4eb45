"""msprobe's layout, which its `compare` reads: dump.json or debug.json, construct.json, stack.json and tensors."""

import json
import math
from collections import Counter, defaultdict
from typing import Any

from npu_probe.interop.export.output import Names, Output, Steps, Use
from npu_probe.interop.export.targets.pt import save
from npu_probe.interop.msprobe_values import TENSOR_FOLDER, is_leaf
from npu_probe.storage.format import DESTINATION, UNINITIALISED
from npu_probe.storage.records import Content, Record, Value

_IN_FILE_NAMES = {"input_args": "input", "input_kwargs": "kwargs"}
_NOTES = (
    "Operators are ATen's and named Aten.*, so against msprobe's own dumps only modules pair.",
    "`requires_grad` is inferred from the backward pass. Buffers and modules' attributes have no place in this format.",
)


def write(steps: Steps, output: Output) -> None:
    for records in steps:
        _Step(records, output).write()
    output.notes |= dict.fromkeys(_NOTES)


class _Step:
    def __init__(self, records: list[Record], output: Output) -> None:
        self._records, self._output = records, output
        self._folder = f"step{records[0].step}/rank{records[0].rank}"
        self._files: dict[Content, str] = {}  # the first of each
        self._file_names = Names()
        self._names: dict[Record, str] = {}
        self._counts: Counter[str] = Counter()
        self._with_gradient = _with_gradient(records)
        # msprobe's compare fails on a dump in which only some tensors are saved.
        read = [v for r in records for v in (*r.inputs, *r.outputs) if v.nan_count is not None]
        self._has_tensors = bool(read) and all(value.content.saved for value in read)
        if not self._has_tensors and any(value.content.saved for value in read):
            output.notes["Only some tensors are saved, so statistics are exported. Choose those with --match."] = None

    def write(self) -> None:
        saved = [record for record in self._records if record.kind == "value" and record.change is None]
        calls = [record for record in self._records if record.kind in ("module", "op")]
        if saved and calls:
            self._output.notes["Saved values are left out beside calls. Export them alone with --match save."] = None
        if not calls:
            self._write_data("debug.json", "debug", {self._name(each): self._saved(each) for each in saved})
            return
        data: dict[str, Any] = {}
        for record in calls:
            data |= self._call(record)
        kinds = {record.kind for record in calls}
        self._write_data("dump.json", "mix" if len(kinds) > 1 else "L0" if "module" in kinds else "L1", data)
        self._write_json("construct.json", {self._names[r]: r.parent and self._names.get(r.parent) for r in calls})
        stacks = defaultdict(list)
        for record in calls:
            if record.origin is not None and record.phase == "forward":
                line = record.origin
                stacks[f"File {line.file}, line {line.line}, in <unknown>, \n {line.code}"].append(self._names[record])
        self._write_json("stack.json", {str(n): [names, [frame]] for n, (frame, names) in enumerate(stacks.items())})

    def _write_data(self, name: str, level: str, data: dict[str, Any]) -> None:
        tensors = str((self._output.folder / self._folder / TENSOR_FOLDER).resolve()) if self._has_tensors else None
        about = {"task": "tensor" if tensors else "statistics", "level": level, "framework": "pytorch"}
        self._write_json(name, about | {"dump_data_dir": tensors, "data": data})

    def _write_json(self, name: str, content: object) -> None:
        with self._output.create(f"{self._folder}/{name}") as file:
            file.write(json.dumps(content, indent=1).encode())  # with a bare NaN, as msprobe has it

    def _number(self, stem: str) -> int:
        self._counts[stem] += 1
        return self._counts[stem] - 1

    def _name(self, record: Record) -> str:
        if record.kind == "value":
            stem = (record.line.name or record.name).replace(":grad", "_grad")
            name = f"{stem}.{self._number(stem)}.debug"
        elif record.kind == "op":  # an operator of backward is a call of its own
            stem = "Aten." + "_".join(record.op.removeprefix("aten.").removesuffix(".default").split("."))
            name = f"{stem}.{self._number(stem)}.forward"
        elif record.forward in self._names and f"{self._names[record.forward]} backward" not in self._counts:
            self._number(f"{self._names[record.forward]} backward")
            name = ".backward.".join(self._names[record.forward].rsplit(".forward.", 1))
        else:
            stem = ".".join(filter(None, ("Module", record.module, record.op.replace(".", "_"))))
            name = f"{stem}.{'backward' if record.phase == 'backward' else 'forward'}.{self._number(stem)}"
        self._names[record] = name
        return name

    def _call(self, record: Record) -> dict[str, Any]:
        name = self._name(record)
        if record.kind == "module" and record.phase == "backward":
            return self._backward(record, name)
        is_module, keywords = record.kind == "module", record.line.keywords
        own = [v for v in record.inputs if is_module and v.role != "activation" and record.phase == "forward"]
        own = [v for v in own if v.name == f"{record.module}.{v.path}".lstrip(".")]
        given = _nest(record, "input", [v for v in record.inputs if v not in own])
        for path, argument in record.arguments.items():
            if not is_module or path.partition(".")[0] in keywords:
                _insert(given, path, _scalar(argument))
        outputs = [v for v in record.outputs if not (is_module and v.written)]
        results = _listed(_nest(record, "output", outputs))
        result = results.get("output", list(results.values())) if isinstance(results, dict) else results
        by_keyword = set(keywords) if is_module else {path.partition(".")[0] for path in record.arguments}
        entry = {
            "input_args": [_listed(each) for key, each in given.items() if key not in by_keyword],
            "input_kwargs": {key: _listed(each) for key, each in given.items() if key in by_keyword},
            "output": result if isinstance(result, list) else [result],
        }
        if parameters := [value for value in own if value.role == "parameter"]:
            entry["parameters"] = {v.path: Use(record, "input", v) for v in parameters}
        return {name: self._filled_entry(entry, name)}

    def _filled_entry(self, entry: dict[str, Any], name: str) -> dict[str, Any]:
        return {key: self._filled(nest, f"{name}.{_IN_FILE_NAMES.get(key, key)}") for key, nest in entry.items()}

    def _backward(self, record: Record, name: str) -> dict[str, Any]:
        forward = record.forward
        parameters = {v.path for v in forward.inputs if v.role == "parameter"} if forward else set()
        leaves = {
            side: [(v.path, Use(record, side, v)) for v in values if not v.written]
            for side, values in (("input", record.inputs), ("output", record.outputs))
        }
        entry = {side: [leaf for path, leaf in found if path not in parameters] for side, found in leaves.items()}
        if forward is not None and forward.repeats_an_input:  # we have the sum of its gradients, not each share
            entry["output"] = []
        found = {name: self._filled_entry(entry, name)}
        if gradients := {path: use for path, use in leaves["output"] if path in parameters}:
            stem = f"{name.rsplit('.', 2)[0]}.parameters_grad"
            own = f"{stem}.{self._number(stem)}"
            found[own] = {path: [leaf] for path, leaf in self._filled(gradients, own).items()}
        return found

    def _saved(self, record: Record) -> Any:
        nest = _nest(record, "output", record.outputs)
        for path, argument in record.arguments.items():
            _insert(nest, path, _scalar(argument))
        return self._filled(_listed(nest.get("value")), self._names[record])

    def _filled(self, nest: Any, name: str) -> Any:
        """msprobe's compare pairs tensors by the names of their files, so each place gets a file of its own."""
        if isinstance(nest, Use):
            return self._leaf(nest, name)
        if isinstance(nest, list):
            return [self._filled(each, f"{name}.{index}") for index, each in enumerate(nest)]
        if isinstance(nest, dict) and not is_leaf(nest):
            return {key: self._filled(each, f"{name}.{key}") for key, each in nest.items()}
        return nest

    def _leaf(self, use: Use, name: str) -> dict[str, Any] | None:
        value = use.value
        if value.status in (UNINITIALISED, DESTINATION):
            return None
        leaf = {"type": "torch.Tensor", "dtype": f"torch.{value.dtype}", "shape": list(value.shape)}
        is_tracked = use.record.phase == "forward" and bool({value.content, value.name} & self._with_gradient)
        file = self._file(use, name) if self._has_tensors else None
        return {**leaf, **_statistics(value), "requires_grad": is_tracked, **({"data_name": file} if file else {})}

    def _file(self, use: Use, name: str) -> str | None:
        content, output, own = use.value.content, self._output, f"{self._file_names.new(name)}.pt"
        file = f"{self._folder}/{TENSOR_FOLDER}/{own}"
        if content in self._files:
            output.link(file, self._files[content])
        elif (data := output.read(content)) is not None:
            save(output, self._files.setdefault(content, file), data, use.value)
        else:
            return None
        output.list_uses([use], file, use.value.dtype)
        return own


def _nest(record: Record, side: str, values: list[Value]) -> dict[str, Any]:
    nest: dict[str, Any] = {}
    for value in values:
        _insert(nest, value.path, Use(record, side, value))
    return nest


def _with_gradient(records: list[Record]) -> set[Content | str]:
    """The values, and names of parameters, for which the step has a gradient."""
    found: set[Content | str] = set()
    for record in records:
        if record.kind == "module" and (forward := record.forward) is not None:
            for gradients, values in ((record.inputs, forward.outputs), (record.outputs, forward.inputs)):
                paths = {gradient.path for gradient in gradients}
                found |= {value.name or value.content for value in values if value.path in paths}
    return found


def _statistics(value: Value) -> dict[str, float | None]:
    """Ours cover the finite elements, and msprobe's all. The sign of an infinity is not recorded."""
    if value.nan_count:
        return dict.fromkeys(("Max", "Min", "Mean", "Norm"), math.nan)
    if value.inf_count and (value.max or 0) <= 0 and value.max is not None:  # a mask
        return {"Max": value.max, "Min": -math.inf, "Mean": -math.inf, "Norm": math.inf}
    if value.inf_count:
        return {"Max": math.inf, "Min": value.min, "Mean": math.inf, "Norm": math.inf}
    is_real = "float" in value.dtype
    return {
        "Max": value.max,
        "Min": value.min,
        "Mean": value.mean if is_real else None,
        "Norm": value.norm if is_real else None,
    }


def _scalar(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_scalar, argument))
    return None if argument is None else {"type": type(argument).__name__, "value": argument}


def _insert(nest: dict[str, Any], path: str, leaf: Any) -> None:
    first, _, rest = path.partition(".")
    inner = nest.get(first, {})
    if rest and isinstance(inner, dict) and not is_leaf(inner):
        _insert(nest.setdefault(first, inner), rest, leaf)
    else:
        nest[path] = leaf


def _listed(nest: Any) -> Any:
    """A mapping whose keys are all numbers was a list."""
    if not isinstance(nest, dict) or is_leaf(nest):
        return nest
    members = {key: _listed(member) for key, member in nest.items()}
    if members and all(key.isdecimal() and int(key) < 2 * len(members) + 8 for key in members):
        return [members.get(str(index)) for index in range(max(map(int, members)) + 1)]
    return members
