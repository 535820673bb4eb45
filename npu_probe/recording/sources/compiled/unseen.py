"""Says when a module has run compiled code that has no taps, and so left no records of what is inside."""

from collections.abc import Iterator

from torch import nn

from npu_probe.recording.context import Compiled, Frame, ThreadState
from npu_probe.recording.naming import Named, innermost
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.shims import internals
from npu_probe.storage import format as fmt

_REMEDY = "Run it eagerly (in vLLM, with --enforce-eager), or compile it with the backend 'npu_probe'."


class UnseenCode:
    """Looks at each module call that entered compiled code, or whose own `__call__` may have done so unnoticed."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._said: set[str] = set()

    def report(self, thread: ThreadState, frame: Frame, module: nn.Module, named: Named) -> bool:
        """Call it when the module has returned. Returns whether its submodules ran unseen."""
        if Compiled.TAPPED in frame.compiled and Compiled.WITH_MODULES not in frame.compiled:
            return False
        if Compiled.WITH_MODULES in frame.compiled or self._skipped_submodules(thread, frame, innermost(module)):
            how = "is compiled" if frame.compiled else "is compiled or calls none of its submodules"
            self._say(named, how, fmt.ONLY_BOUNDARY if self._has_boundary(frame) else fmt.NOT_EVEN_BOUNDARY)
            return True
        is_whole = internals.runs_compiled(module)
        if frame.compiled and (is_whole or self._recorder.sees_operators):
            self._say(named, "is compiled" if is_whole else "calls a function that is compiled", fmt.NO_FUSED_OPERATORS)
        return False

    def _has_boundary(self, frame: Frame) -> bool:
        """Whether the results of the compiled code reach a module's record, or the user has left the module out."""
        return self._recorder.config.level in ("mix", "L0") or frame.nearest_recorded() is not None

    def _skipped_submodules(self, thread: ThreadState, frame: Frame, module: nn.Module) -> bool:
        """Whether it has submodules with weights, and called none. This needs no sight of the compiler."""
        has_weights = False
        for child in _callable_children(module):
            named = self._recorder.names.find(child, module)
            outer = thread.last_frames.get(named.path) if named is not None else None
            while outer is not None and outer is not frame:
                outer = outer.outer
            if outer is frame:
                return False
            has_weights = has_weights or next(child.parameters(), None) is not None
        return has_weights

    def _say(self, named: Named, how: str, consequence: str) -> None:
        """In the dump for each module, and on the console for the first of each kind."""
        message = f"Module {named.path!r} {how}, {consequence}. {_REMEDY}"
        self._recorder.note(message, aloud=consequence not in self._said)
        self._said.add(consequence)


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """Its submodules, looking through containers such as ModuleList."""
    for child in map(innermost, module.children()):
        yield from _callable_children(child) if type(child).forward is nn.Module.forward else (child,)
