"""msprobe's PyTorch dumps: dump.json with construct.json and stack.json, or debug.json, for each step and rank."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_probe.errors import DumpError
from npu_probe.interop.calls import Call, Remarks, Stored, broken, unknown_inputs
from npu_probe.interop.foreign import claim, make_run
from npu_probe.interop.msprobe_values import is_leaf, is_tensor, leaves, plain, read_json, stored
from npu_probe.storage.format import MSPROBE
from npu_probe.storage.reader import Run

TITLE = MSPROBE
PATTERN = re.compile(r"(/step(?P<step>\d+)/(?P<kind>rank|proc|pid)(?P<number>\d*))?/(dump|debug)\.json$")
_LIMITS = (
    "msprobe has no record of the root module or the optimizer, and does not say which call made a value. Values are "
    "linked where their contents or statistics are equal.",
)
_MODULE = re.compile(
    r"Module\.(?:(?P<path>.*)\.)?(?P<op>[^.]+)\.(?P<phase>forward|backward|parameters_grad)\.(?P<n>\d+)"
)
_API = re.compile(r"(?P<op>.+)\.\d+\.(?P<phase>forward|backward)")
_SAVED = re.compile(r"(?P<name>.+)\.(?P<n>\d+)\.debug")
_FRAME = re.compile(r"File (?P<file>.+?), line (?P<line>\d+), in .*?, \n ?(?P<code>.*)", re.DOTALL)
_LIBRARY = re.compile(r"[/\\](torch|torch_npu|msprobe)[/\\]")


def open_dump(folder: Path, matches: list[re.Match[str]]) -> Run:
    """A process without a rank has its pid in the name of its folder."""
    unranked = sorted({match["number"] or "" for match in matches if match["kind"] != "rank" or not match["number"]})
    first_free = max((int(m["number"]) + 1 for m in matches if m["kind"] == "rank" and m["number"]), default=0)
    if len(unranked) > 1:
        raise DumpError(
            f"{folder} holds the dumps of several processes without a rank ({', '.join(unranked[:3])}), as it does "
            "after several runs. Remove the folders of the others, or open one."
        )
    files: dict[int, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    places: dict[Any, str] = {}
    for match in matches:
        rank = int(match["number"]) if match["kind"] == "rank" and match["number"] else first_free
        step, path = int(match["step"] or 0), Path(match.string)
        claim(places, (rank, step, path.name), match.string)
        files[rank][step].append(path)
    return make_run(folder, TITLE, files, _describe, _LIMITS, config=_options(Path(matches[0].string)))


def _options(path: Path) -> dict[str, str]:
    """They stand at the top of a file that may be large."""
    try:
        with path.open("rb") as file:
            start = file.read(1000).decode(errors="replace")
    except OSError as error:
        raise broken(path, error.strerror) from None
    return dict(re.findall(r'"(task|level)":\s*"(\w+)"', start))


def _describe(files: list[Path], remarks: Remarks) -> Iterator[Call]:
    for path in sorted(files, reverse=True):
        try:
            content = read_json(path)
            if content.get("framework", "pytorch") != "pytorch" or not isinstance(content.get("data"), dict):
                raise broken(path, "it is no dump of msprobe for PyTorch")
            if not content["data"]:
                raise broken(path, "it holds no records, as when the run ended before `stop`")
            if (path.parent / "dump_error_info.log").exists():
                remarks.damaged(f"msprobe met errors while it wrote {path}: see dump_error_info.log beside it.")
            step = _Step(path.parent, remarks)
            yield from step.saved(content["data"]) if path.name == "debug.json" else step.calls(content["data"])
        except DumpError as error:
            remarks.damaged(str(error))
        except (TypeError, ValueError, AttributeError, KeyError, IndexError, RecursionError) as error:
            remarks.damaged(str(broken(path, f"its records are not in msprobe's form ({error!r})")))


class _Step:
    def __init__(self, folder: Path, remarks: Remarks) -> None:
        self._folder, self._remarks = folder, remarks

    def _beside(self, name: str, lack: str) -> dict[str, Any]:
        if (self._folder / name).exists():
            return read_json(self._folder / name)
        self._remarks.note(f"The dump has no {name}, so {lack}.")
        return {}

    def _take(self, nest: Any, path: str, ports: dict[str, Stored], others: dict[str, Any]) -> None:
        for own_path, leaf in leaves(nest, path):
            if is_tensor(leaf):
                ports[own_path] = stored(leaf, self._folder, self._remarks)
            else:
                others[own_path] = plain(leaf)

    def calls(self, data: dict[str, Any]) -> list[Call]:
        calls: dict[str, Call] = {}
        gradients = []
        for name, record in data.items():
            match = _MODULE.fullmatch(name) or _API.fullmatch(name)
            if match is None:
                self._remarks.damaged(f"Records such as {name!r} are of a kind that is not known, and were left out.")
            elif match["phase"] == "parameters_grad":
                gradients.append((match, record, len(calls)))
            else:
                calls[name] = self._call(name, match, record)
        self._link(calls)
        return self._with_gradients(list(calls.values()), gradients)

    def _with_gradients(self, calls: list[Call], gradients: list[tuple[re.Match[str], Any, int]]) -> list[Call]:
        """They join the module's backward record next to them. Without one, as for a tied weight, they stand alone."""
        places = [at for at, call in enumerate(calls) if (call.kind, call.phase) == ("module", "backward")]
        ordered = [(float(at), call) for at, call in enumerate(calls)]
        for match, record, position in gradients:
            after, module = bisect.bisect_left(places, position), match["path"] or ""
            neighbours = (calls[at] for at in reversed(places[max(0, after - 1) : after + 1]))
            if (owner := next((each for each in neighbours if each.module == module), None)) is None:
                owner = Call(match.string, module, match["op"], unknown_inputs(), kind="module", phase="backward")
                owner.input_role, owner.parent = "gradient", calls[places[after - 1]].parent if after else None
                ordered.append((position - 0.5, owner))
            for parameter, nest in record.items():
                self._take(_alone(nest), parameter, owner.outputs, {})
        return [call for _, call in sorted(ordered, key=lambda pair: pair[0])]

    def _call(self, name: str, match: re.Match[str], record: dict[str, Any]) -> Call:
        is_module = match.re is _MODULE
        call = Call(
            name, match["path"] or "" if is_module else "", match["op"], phase=match["phase"], is_node=is_module
        )
        call.kind, call.input_role = (
            "module" if is_module else "op",
            "gradient" if call.phase == "backward" else "activation",
        )
        self._take(record.get("input_args", record.get("input")), "input", call.inputs, call.arguments)
        self._take(keywords := record.get("input_kwargs") or {}, "", call.inputs, call.arguments)
        parameters: dict[str, Stored] = {}
        for key, nest in (record.get("parameters") or {}).items():
            self._take(nest, key, parameters, {})
        for path, parameter in parameters.items():
            parameter.parameter = f"{call.module}.{path}".lstrip(".")
        call.inputs, call.keywords = call.inputs | parameters, tuple(keywords)
        self._take(_alone(record.get("output")), "output", call.outputs, {})
        return call

    def _link(self, calls: dict[str, Call]) -> None:
        """construct.json nests backward calls by chance, so they take their places from their forward calls."""
        parents, sources = self._beside("construct.json", "calls are not nested"), self._sources()
        forwards = {name: calls.get(_in_phase(name, "forward")) for name, c in calls.items() if c.phase == "backward"}
        for name, call in calls.items():
            parent = calls.get(parents.get(name) or "") if isinstance(parents.get(name), str) else None
            if call.phase == "forward" and parent is not None and parent.kind == "module":
                is_above = call.kind == "op" or f"{call.module}.".startswith(f"{parent.module}.".lstrip("."))
                call.parent = (
                    parent if parent.phase == "forward" and is_above and not _is_inside(parent, call) else None
                )
                call.module = parent.module if call.kind == "op" and call.parent else call.module
                if parent.phase == "backward" and not call.outputs:  # how checkpointing ends a recomputation
                    call.flags += ("raised",)
            call.source = sources.get(name)
        positions = {call: position for position, call in enumerate(calls.values())}
        for name, forward in forwards.items():
            if forward is None:
                continue
            call, outer = calls[name], forward.parent
            call.forward, call.module, call.source = forward, forward.module, forward.source
            if call.kind == "op":  # what autograd has kept for it is not in its record
                call.op += "_backward"
                call.inputs |= {f"forward.{path}": each for path, each in (forward.inputs | forward.outputs).items()}
            while outer is not None and call.parent is None:
                around, outer = calls.get(_in_phase(outer.name, "backward")), outer.parent
                # A module whose input needs no gradient has its record before those of its insides.
                call.parent = around if around and (call.kind == "op" or positions[around] > positions[call]) else None

        for call in calls.values():  # without a module around it, each call is the edge at which runs must agree
            call.is_node |= call.parent is None

    def _sources(self) -> dict[str, tuple[str, int, str]]:
        found: dict[str, tuple[str, int, str]] = {}
        for names, frames in self._beside("stack.json", "calls have no source lines").values():
            matches = (_FRAME.fullmatch(str(frame)) for frame in frames or ())
            if users := next((each for each in matches if each and not _LIBRARY.search(each["file"])), None):
                found |= dict.fromkeys(names, (users["file"], int(users["line"]), users["code"].strip()))
        return found

    def saved(self, data: dict[str, Any]) -> list[Call]:
        """Under the names that our `save` gives them. The reader numbers the repeats."""
        calls, counts = [], Counter(match["name"] for key in data if (match := _SAVED.fullmatch(key)))
        for key, nest in data.items():
            name = match["name"] if (match := _SAVED.fullmatch(key)) else key
            is_gradient = name.endswith("_grad") and name.removesuffix("_grad") in counts
            if is_gradient:
                stem = name.removesuffix("_grad")
                nests = {f"{stem}{path.removeprefix('value')}:grad": leaf for path, leaf in leaves(nest, "value")}
            for own_name, own in (nests if is_gradient else {name: nest}).items():
                call = Call(own_name, "", "save", kind="value", is_node=False)
                call.phase, call.input_role = ("backward", "gradient") if is_gradient else ("forward", "activation")
                self._take(_with_plain_lists(own, "value", call.arguments), "value", call.inputs, call.arguments)
                call.outputs = call.inputs
                calls.append(call)
        return calls


def _with_plain_lists(nest: Any, path: str, others: dict[str, Any]) -> Any:
    """We keep a list of numbers as one value. Returns the nest without those."""
    if isinstance(nest, list) and all(isinstance(each, dict) and "value" in each and "type" in each for each in nest):
        others[path] = list(map(plain, nest))
        return None
    if isinstance(nest, list):
        return [_with_plain_lists(each, f"{path}.{index}", others) for index, each in enumerate(nest)]
    if isinstance(nest, dict) and not is_leaf(nest):
        return {key: _with_plain_lists(each, f"{path}.{key}", others) for key, each in nest.items()}
    return nest


def _alone(nest: Any) -> Any:
    return nest[0] if isinstance(nest, list) and len(nest) == 1 else nest


def _in_phase(name: str, phase: str) -> str:
    return re.sub(r"\.(forward|backward)(\.\d+)?$", rf".{phase}\2", name)


def _is_inside(call: Call | None, outer: Call) -> bool:
    return call is not None and (call is outer or _is_inside(call.parent, outer))
