"""msprobe's PrecisionDebugger, as an adapter over one Probe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import nn

from npu_probe.config import Config, make_config
from npu_probe.errors import ConfigError, ProbeError, warn
from npu_probe.recording.identity import Identity
from npu_probe.recording.naming import Named
from npu_probe.recording.probe import PathLike, Probe, as_models
from npu_probe.storage.following import make_capture_config

Models = nn.Module | Sequence[nn.Module] | None


class _DebuggerProbe(Probe):
    """msprobe learns the rank, the models and the tokens only at each `start`."""

    def __init__(self, session: _Session, models: list[nn.Module] | None, rank: int | None) -> None:
        self._rank = rank
        self.first_step = session.step
        super().__init__(session.config, models, session.file)

    def _identify(self) -> Identity:
        found = super()._identify()
        if self._rank is None or self._rank == found.rank != 0:
            return found
        return Identity(self._rank, 0, "rank_id")  # processes that number themselves share nothing that names their run

    def watch_also(self, models: list[nn.Module], tokens: tuple[int, int] | None) -> None:
        if (recorder := self._recorder) is not None:
            for model in models:
                recorder.names.add_root(model)
            calls = 0 if recorder.root is None else recorder.root + 1  # msprobe counts from this `start`
            shifted = None if tokens is None else (tokens[0] + calls, tokens[1] + calls)
            recorder.select_tokens(shifted)

    def flush(self) -> None:
        """Scripts for msprobe never close, and expect a whole dump after `stop`."""
        if self._recorder is not None:
            self._recorder.writer.flush(whole=True)

    def single_out(self, module: nn.Module, name: str) -> Named | None:
        return self._recorder.names.single_out(module, name) if self._recorder else None


class _Session:
    def __init__(self, config: Config, file: PathLike | None) -> None:
        self.config = config
        self.file = file
        self.probe: _DebuggerProbe | None = None
        self.step = 0
        self.custom_apis: dict[tuple[int, str], tuple[object, str]] = {}
        self.untrace: dict[tuple[int, str], Callable[[], None]] = {}
        self.singled_out: list[Named] = []

    def open(self, models: list[nn.Module] | None = None, rank: int | None = None) -> _DebuggerProbe:
        if self.probe is None:
            self.probe = _DebuggerProbe(self, models, rank)
        for key, (owner, name) in self.custom_apis.items():
            if key not in self.untrace:
                self.untrace[key] = self.probe.trace(owner, key[1], name)
        return self.probe


class PrecisionDebugger:
    """As in msprobe, a process has one: later constructor calls change nothing, and the methods work on the class."""

    _session: ClassVar[_Session | None] = None

    def __init__(
        self,
        config_path: PathLike | None = None,
        task: str | None = None,
        dump_path: PathLike | None = None,
        level: str | None = None,
        step: Any = None,
    ) -> None:
        if PrecisionDebugger._session is None:
            options = {"task": task, "dump_path": dump_path, "level": level, "steps": step}
            config = make_capture_config(config_path, options, defaults={"level": "L1", "dump_path": "dump_path"})
            PrecisionDebugger._session = _Session(config, config_path)

    @classmethod
    def start(
        cls,
        model: Models = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: object = None,
    ) -> None:
        session, models = _current(), as_models(model)
        if rank_id is not None and (type(rank_id) is not int or rank_id < 0):
            raise ConfigError(f"`rank_id` cannot be {rank_id!r}. Give an integer from 0 up.")
        if scheduled_tokens:
            warn("`scheduled_tokens` is not honoured: the rows of all requests are recorded.")
        tokens = make_config(None, {"dump_path": session.config.dump_path, "token_range": token_range}).token_range
        probe = session.open(models, rank_id)
        probe.watch_also(models or [], tokens or session.config.token_range)
        probe.resume()

    @classmethod
    def stop(cls) -> None:
        """Pause, and wait until the records are on disk. A new `start` continues the same step."""
        session = _current()
        if session.probe is not None:
            if session.config.level != "debug":  # `save` needs no `start`
                session.probe.pause()
            session.probe.flush()

    @classmethod
    def step(cls, dump: bool = True) -> None:
        """vllm-ascend passes `dump=False` after a dummy run, which is no step."""
        session = _current()
        if not dump:
            return
        session.step += 1
        if session.probe is not None:
            session.probe.step()
            session.probe.flush()

    @classmethod
    def save(cls, variable: object, name: str, save_backward: bool = True) -> None:
        session = PrecisionDebugger._session
        if session is not None and (session.probe is not None or session.config.level == "debug"):
            session.open().save(name, variable, save_backward)

    @classmethod
    def set_init_step(cls, step: int) -> None:
        session = _current()
        if type(step) is not int or step < 0:
            raise ConfigError(f"The first step cannot be {step!r}. Give an integer from 0 up.")
        if session.probe is not None:
            raise ProbeError("Recording has begun, so steps cannot be numbered anew. Call set_init_step before start.")
        session.step = step

    @classmethod
    def register_custom_api(cls, module: object, api: str, api_prefix: str | None = None) -> None:
        session = _current()
        if not isinstance(api, str) or not callable(getattr(module, api, None)):
            raise ConfigError(f"{module!r} has no function {api!r}. Give the module or class, and the function's name.")
        session.custom_apis[id(module), api] = module, f"{api_prefix or getattr(module, '__name__', 'Custom')}.{api}"
        if session.probe is not None:
            session.open()

    @classmethod
    def restore_custom_api(cls, module: object, api: str) -> None:
        session = _current()
        session.custom_apis.pop((id(module), api), None)
        if undo := session.untrace.pop((id(module), api), None):
            undo()


def _current() -> _Session:
    if PrecisionDebugger._session is None:
        raise ProbeError("There is no PrecisionDebugger yet. Create one first.")
    return PrecisionDebugger._session


def module_dump(module: nn.Module, dump_name: str) -> None:
    """Until `module_dump_end`, record this module's calls at any level, and nothing inside them."""
    session = _current()
    if not isinstance(module, nn.Module) or not isinstance(dump_name, str):
        raise ConfigError("module_dump takes an nn.Module and a name.")
    if session.probe is None:
        raise ProbeError("module_dump needs a running debugger. Call PrecisionDebugger.start first.")
    if (named := session.probe.single_out(module, dump_name)) is not None:
        named.always = named.mutes = True
        session.singled_out.append(named)


def module_dump_end() -> None:
    for named in (singled_out := _current().singled_out):
        named.always = named.mutes = False
    singled_out.clear()
