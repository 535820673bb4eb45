"""Finds out who writes to a tensor: its memory is checked before and after every operator."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from npu_probe.config import WatchRule
from npu_probe.errors import warn
from npu_probe.recording.call_sites import Source
from npu_probe.recording.context import Call
from npu_probe.recording.recorder import Recorder
from npu_probe.recording.selection import Choice, matches, names_call
from npu_probe.recording.shims import internals
from npu_probe.recording.sources.targeted.region import Region, Window, region_of
from npu_probe.recording.values.memory import Known
from npu_probe.short_path import with_shared_slots
from npu_probe.storage import format as fmt
from npu_probe.summary.measure import summarize
from npu_probe.summary.model import Summary
from npu_probe.summary.transfer import fetch


class Site(NamedTuple):
    """An operator's call, whether or not it gets a record."""

    call: Call
    source: Source | None

    def __str__(self) -> str:
        line = self.source and self.source.line
        return self.call.op + (f" at {line.file}:{line.line}" if line else "")


@dataclass(eq=False)
class Watch:
    name: str
    region: Region
    limit: int | None
    full: bool
    until: str | None = None
    state: object = None  # a fingerprint, or a summary where a device gives none
    known: Known | None = None  # the content that has this state
    known_in: tuple[int, int] = (-1, -1)  # the step, and the recorder's count of interruptions
    checks: int = 0  # in this step
    has_changed: bool = False  # in this step
    collective: tuple[Site, Any] | None = None  # it has declared a write, and its Work is not known to be done


@dataclass
class Watching:
    """What is known before an operator runs."""

    site: Site
    declared: dict[Watch, tuple[list[Window], torch.Tensor | None]] = field(default_factory=dict)


@with_shared_slots
class Watches:
    __slots__ = ("_active", "_changes", "_last", "_lock", "_matched", "_recorder", "_rules", "wanted")

    def __init__(self, recorder: Recorder) -> None:
        self.wanted = bool(recorder.config.watch)
        self._recorder = recorder
        self._rules = recorder.config.watch
        self._matched: set[WatchRule] = set()
        self._active: dict[Watch, None] = {}
        self._changes: Counter[str] = Counter()
        self._last: Site | None = None
        self._lock = recorder.lock

    def add(self, tensor: object, name: str, limit: int | None, full: bool) -> None:
        region = region_of(tensor)
        with self._lock:
            self.remove(name)
            self._changes[name] = 0
            self._begin(Watch(name, region, limit, full))

    def remove(self, name: str) -> None:
        with self._lock:
            for watch in self._named(name):
                self._look_between(watch, self._here("unwatch"))
                self._end(watch)

    def _named(self, name: str) -> list[Watch]:
        return [watch for watch in self._active if watch.name == name]

    def _begin(self, watch: Watch) -> None:
        self._active[watch], self.wanted = None, True
        self._look_between(watch, self._here("watch"))

    def _end(self, watch: Watch) -> None:
        self._report_quiet(watch)
        self._active.pop(watch, None)
        self.wanted = bool(self._active or self._rules)

    def end_step(self) -> None:
        with self._lock:
            for watch in list(self._active):
                self._look_between(watch, self._here("the end of the step"))
                self._report_quiet(watch)
                watch.has_changed = False

    def _here(self, what: str) -> Site:
        recorder = self._recorder
        call: Call = fmt.CallLine(-1, "op", "forward", "", what, root=recorder.root)
        return Site(call, recorder.call_sites.caller())

    # Rules of the configuration

    def watch_constant(self, tensor: torch.Tensor, name: str) -> None:
        """Apply the rules to a parameter or buffer. The module source names each once a step."""
        for rule in self._rules:
            if rule.parameter is not None and matches(rule.parameter, [name]):
                self._apply(rule, tensor, name)

    def _watch_result(self, call: Call, results: Iterable[torch.Tensor]) -> None:
        for rule in self._rules:
            if rule.output_of is not None and call.phase == "forward" and names_call(rule.output_of, call):
                for tensor in list(results)[:1]:
                    self._apply(rule, tensor, rule.output_of)

    def _apply(self, rule: WatchRule, tensor: torch.Tensor, name: str) -> None:
        """Each result gets a watch of its own, and they share the limit."""
        with self._lock:
            self._matched.add(rule)
            if self._changes[name] != rule.limit and (rule.output_of is not None or not self._named(name)):
                self._begin(Watch(name, region_of(tensor), rule.limit, rule.full, rule.until))

    def report_unmatched(self) -> None:
        for rule in self._rules:
            if rule not in self._matched:
                message = f"The watch on {rule.parameter or rule.output_of!r} matched nothing, so nothing was checked."
                self._recorder.note(message)
                warn(message)

    # Around an operator

    def before(self, call: Call, source: Source | None, written: list[torch.Tensor]) -> Watching:
        watching = Watching(Site(call, source))
        with self._lock, internals.unobserved():
            for watch in list(self._active):
                self._look_between(watch, watching.site)
                if windows := watch.region.overlaps(written):
                    watching.declared[watch] = windows, watch.region.outside(windows)
        return watching

    def after(self, watching: Watching, results: list[torch.Tensor], work: Any = None) -> None:
        site = watching.site
        with self._lock, internals.unobserved():
            for watch in list(self._active):
                windows, before = watching.declared.get(watch, ([], None))
                if windows and site.call.collective is not None:
                    watch.collective = site, work
                elif watch.collective is None:
                    after = None if before is None else watch.region.outside(windows)
                    strayed = not windows or (before is not None and after is not None and not before.equal(after))
                    self._look(watch, site, fmt.UNDECLARED_WRITE if strayed else fmt.DECLARED_WRITE)
                if watch.until is not None and names_call(watch.until, site.call):
                    self._end(watch)
            self._last = site
            self._watch_result(site.call, results)

    def _look_between(self, watch: Watch, site: Site) -> None:
        """A collective's result arrives while other operators run."""
        if watch.collective is None:
            self._look(watch, site, fmt.BETWEEN_OPERATORS)
            return
        launch, work = watch.collective
        if work is None:
            watch.collective = None if self._look(watch, launch, fmt.DECLARED_WRITE) else watch.collective
        elif work.is_completed():
            watch.collective = None
            self._look(watch, launch, fmt.DECLARED_WRITE)

    def _look(self, watch: Watch, site: Site, change: str) -> bool:
        """Returns whether it has changed."""
        recorder = self._recorder
        if not recorder.live or recorder.tape is not None or watch not in self._active:
            return False
        with internals.unobserved():
            tensor = watch.region.tensor()
            state = None if tensor is None else self._state(tensor, watch)
        before, (step, interruptions) = watch.known, watch.known_in
        if tensor is None:
            watch.known = None
            if watch.region.is_freed:
                self._end(watch)
            return False
        watch.checks += 1
        is_comparable = before is not None and interruptions == recorder.interruptions
        if is_comparable and state == watch.state:
            return False
        known = recorder.values.meter.describe(tensor, watch.region.geometry, "activation")
        known.line.producer = site.call.id if is_comparable and change != fmt.BETWEEN_OPERATORS else None
        watch.known = recorder.values.meter.measure(known, tensor, Choice(record=True, save=watch.full, any_size=True))
        watch.state, watch.known_in = state, (recorder.step, recorder.interruptions)
        if before is None or not is_comparable:
            return False
        watch.has_changed = True
        self._changes[watch.name] += 1
        if self._changes[watch.name] == watch.limit:
            recorder.note(f"The watch {watch.name!r} ended at its limit of {watch.limit} change(s).")
            for each in self._named(watch.name):
                self._end(each)
        call = self._record(watch, site.call, change)
        call.inputs, call.outputs = [("before", before, "activation", True)], [("after", known, "activation", True)]
        if change == fmt.BETWEEN_OPERATORS and self._last is not None:
            call.arguments["after"] = str(self._last)
        recorder.emit(call, site.source, step)
        return True

    def _state(self, tensor: torch.Tensor, watch: Watch) -> object:
        if (fingerprint := self._recorder.values.meter.fingerprint(tensor, watch.region.geometry)) is not None:
            return fingerprint
        summary = summarize(tensor)
        summary = summary if isinstance(summary, Summary) else fetch([summary])[0]
        return summary.fingerprint or summary

    def _record(self, watch: Watch, at: Call, change: str) -> Call:
        call: Call = fmt.CallLine(self._recorder.next_id(), "value", at.phase, at.module, at.op, name=watch.name)
        call.call, call.root, call.thread, call.flags = at.call, at.root, at.thread, (fmt.WATCH,)
        call.arguments = {"change": change}
        self._recorder.writer.index(fmt.WatchEntry(watch.name, change, self._recorder.step))
        return call

    def _report_quiet(self, watch: Watch) -> None:
        """So that a dump tells a tensor that kept its content from one that was never checked."""
        checks, watch.checks = watch.checks, 0
        if checks and not watch.has_changed:
            call = self._record(watch, self._here("watch").call, fmt.NO_CHANGE)
            call.arguments["checks"] = checks
            self._recorder.emit(call, None, self._recorder.step)
