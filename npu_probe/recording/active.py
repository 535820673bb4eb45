"""The active capture, for code that no probe has installed: a compiled graph outlives the probe that saw it made."""

from npu_probe.recording.recorder import Recorder
from npu_probe.recording.stepping import Stepper


class Capture:
    """The parts of an open probe that compiled code feeds."""

    def __init__(self, recorder: Recorder, stepper: Stepper) -> None:
        self.recorder = recorder
        self.stepper = stepper


_active: Capture | None = None


def active_capture() -> Capture | None:
    """That of `Probe.active`. None also on a rank that is not selected."""
    return _active


def activate(capture: Capture | None) -> None:
    global _active
    _active = capture
