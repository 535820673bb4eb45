"""`torch.compile(model, backend="npu_probe", options={...})`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from npu_probe.config import Config, make_config
from npu_probe.config.values import nearest
from npu_probe.errors import ConfigError
from npu_probe.recording.probe import Probe
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import compiler
from npu_probe.recording.sources.compiled.execution import Execution
from npu_probe.recording.sources.compiled.feeding import FEEDS_ACTIVE_PROBE, flush_whole
from npu_probe.recording.sources.compiled.functions import active_ledger, ledger_of
from npu_probe.recording.sources.compiled.outline import Outline
from npu_probe.recording.sources.compiled.taps import Tapper
from npu_probe.recording.stepping import Stepper

_OWN_OPTIONS = ("inner", "inner_options", "taps", "config")
_TAPS = ("safe", "all")


class CompiledProbe(Probe):
    """Shared by all graphs with one `dump_path`. No block ends it, so a flush leaves a whole dump."""

    watches_eager_code = False

    def _install(self, recorder: Recorder, stepper: Stepper) -> None:
        self._undo.callback(stepper.install())
        recorder.open_step(0)

    def flush(self) -> None:
        flush_whole(self._capture)


def backend(
    graph: fx.GraphModule, inputs: list[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """docs/reference/graphs.md lists the options."""
    options = dict(options or {})
    valid = [*_OWN_OPTIONS, *(option.name for option in dataclasses.fields(Config))]
    for name in options.keys() - valid:
        raise ConfigError(f"Unknown option {name!r}. {nearest(name, valid)} Give the compiler's in `inner_options`.")
    inner = _inner_backend(options.pop("inner", None) or "inductor", options.pop("inner_options", None), mode)
    taps = options.pop("taps", None) or "safe"
    if taps not in _TAPS:
        raise ConfigError(f"Option 'taps' cannot be {taps!r}. {nearest(taps, _TAPS)}")
    probe = _probe_for(options)
    if probe is None or probe.watches_eager_code:
        graph.meta[FEEDS_ACTIVE_PROBE] = True
    if probe is not None and ledger_of(probe._capture) is None:  # a rank that is not selected
        return inner(graph, inputs)  # type: ignore[no-any-return]
    outline = Outline(graph)
    compiled = _compile(inner, graph, inputs, Tapper(outline, every_node=taps == "all"))

    def run(*arguments: Any) -> Any:
        ledger = active_ledger() if probe is None else ledger_of(probe._capture)
        return compiled(*arguments) if ledger is None else Execution(ledger, outline).call(compiled, arguments)

    return run


def _compile(inner: compiler.Compiler, graph: fx.GraphModule, inputs: list[Any], tapper: Tapper) -> Any:
    with compiler.wrapping_aten_compilers(tapper.wrap):
        compiled = inner(graph, inputs)
        if not tapper.saw_aten_graph and (plain := compiler.graph_run_by(compiled)) is not None:
            # The same kernels run, but now there is a backward graph to tap.
            compiled = compiler.named_backend("aot_eager", None, None)(plain, inputs)
    if tapper.saw_aten_graph:
        return compiled
    recorded = tapper.at_boundary(graph, compiled)
    return lambda *arguments: recorded(list(arguments))


def _inner_backend(inner: Any, options: Any, mode: str | None) -> compiler.Compiler:
    if options is not None and not isinstance(options, Mapping):
        raise ConfigError(f"Option 'inner_options' cannot be {options!r}. Give a dict of the inner backend's options.")
    if callable(inner):
        keywords = {name: given for name, given in (("options", options), ("mode", mode)) if given}
        return functools.partial(inner, **keywords)
    names = [name for name in compiler.backend_names() if name != "npu_probe"]
    if inner not in names:
        raise ConfigError(f"Option 'inner' cannot be {inner!r}. Give a callable or a name. {nearest(inner, names)}")
    return compiler.named_backend(inner, dict(options) if options else None, mode)


def _probe_for(options: dict[str, Any]) -> Probe | None:
    """None for whichever probe is active when the graph runs."""
    if not options and (Probe.active is not None or os.environ.get("NPU_PROBE")):
        return None
    file = options.pop("config", None)
    config = make_config(file, options, defaults={"step_on": "auto"})
    for probe in list(Probe.open_probes):
        if probe.config.dump_path != config.dump_path:
            continue
        if probe.watches_eager_code or probe.config == config:
            return probe
        if not config.overwrite:
            raise ConfigError(
                f"Compiled code already records into {config.dump_path} with other options. "
                "Give the same options, another dump_path, or overwrite=True."
            )
        probe.close()
    return CompiledProbe(config, None, file)
