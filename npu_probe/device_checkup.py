"""Tries npu_probe on a real device for `npu-probe doctor --device`, in a process that may hang or crash."""

import contextlib
import importlib
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import npu_probe
from npu_probe.attach import checkup
from npu_probe.attach.checkup import CheckError
from npu_probe.demo import runs
from npu_probe.demo.model import VOCABULARY, WIDTH, Transformer
from npu_probe.summary import chips, fused_trial, operators, paths
from npu_probe.summary.fused_trial import Case
from npu_probe.summary.measure import summarize
from npu_probe.summary.model import Summary
from npu_probe.summary.partials import NO_FINGERPRINT
from npu_probe.summary.transfer import fetch

_SETTINGS = ("TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING", "PYTORCH_NPU_ALLOC_CONF")
_BUSY_STEP = 0.05  # seconds: a shorter step is all launches, unlike those that people record
_WIDEST = 2048
_REPEATS = 3


def _choose(name: str) -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    kinds = [kind for kind in ("npu", "cuda") if hasattr(torch, kind) and getattr(torch, kind).is_available()]
    kind, _, index = (kinds[0] if name == "auto" and kinds else name).partition(":")
    if kind not in kinds or not (index or "0").isdecimal() or int(index or 0) >= getattr(torch, kind).device_count():
        asked = "no NPU or GPU" if name == "auto" else f"no device {name!r}"
        raise CheckError(f"torch finds {asked}. The line `devices` lists what it finds.")
    device = torch.device(kind, int(index or 0))
    getattr(torch, kind).set_device(device)
    return device


class Checkup:
    """Each public method is a check. It returns what it has found, or raises CheckError."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._folder = folder

    def choose_device(self) -> str:
        self._device = device = _choose(self._name)
        self._runtime: Any = getattr(torch, device.type)
        self._half = torch.bfloat16 if chips.can_reduce(device, torch.bfloat16) else torch.float16
        settings = [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ]
        return ", ".join([f"{device} ({self._runtime.get_device_name(device)})", *settings])

    def summary_path(self) -> str:
        began = time.perf_counter()
        objection = paths.why_no_triton(self._device)
        if objection is None:
            return f"the Triton kernel, compiled and tried in {time.perf_counter() - began:.0f} s"
        if paths.why_triton_is_not_tried(self._device) is None:
            raise CheckError(f"torch operators: {objection}")
        return f"torch operators: {objection}"

    def summaries(self) -> str:
        count, unhashed = 0, 0
        for case, found in self._summaries():
            count, unhashed = count + 1, unhashed + (found.fingerprint is None)
            if found.fingerprint is None and isinstance(host := summarize(case.tensor), Summary):
                found.fingerprint, found.left_out = host.fingerprint, host.left_out
            if fault := case.fault(found, None):
                raise CheckError(f"for {case.name}, the device gives {fault}")
        return f"{count} equal the CPU's" + (f"; {unhashed} have no fingerprint on this chip" if unhashed else "")

    def _summaries(self) -> Iterator[tuple[Case, Summary]]:
        """By the way that recording takes, and by the operators that stand in where Triton declines."""
        large = torch.randn(2100, 2100)
        cases = [Case(f"a large {dtype} tensor", large.to(dtype)) for dtype in (torch.float32, self._half)]
        for case in [*fused_trial.cases(), *cases, Case("a transposed tensor", large[:100].t())]:
            if not chips.can_reduce(self._device, case.tensor.dtype):
                continue
            tensor = case.on(self._device)
            if case.box is None:
                pending = summarize(tensor)
                assert not isinstance(pending, Summary)
                pending.batch.close(on_its_stream=True)
                yield case, fetch([pending])[0]
            reduction = operators.reduce(tensor, case.box)
            yield case, reduction.finish(reduction.joined().cpu().numpy())

    def eager(self) -> str:
        model, tokens = self._model()

        def results(recording: contextlib.AbstractContextManager[object]) -> list[torch.Tensor]:
            model.zero_grad()
            with recording:
                loss = model(tokens)
                loss.backward()
            return [each.detach().cpu() for each in (loss, *(p.grad for p in model.parameters() if p.grad is not None))]

        plain, *others = (results(contextlib.nullcontext()) for _ in range(_REPEATS))
        steady = [i for i, each in enumerate(plain) if all(torch.equal(each, other[i]) for other in others)]
        if not steady:
            raise CheckError("not checked: the device gives other bits at each run, even without recording")
        for level in ("L0", "mix"):
            recorded = results(npu_probe.capture(model, self._folder / level, level=level))
            _require_whole(self._folder / level)
            if changed := sum(not torch.equal(plain[i], recorded[i]) for i in steady):
                raise CheckError(f"recording at {level} changes {changed} of the loss and the gradients")
        unsteady = f"; {len(plain) - len(steady)} more vary even without it" if len(steady) < len(plain) else ""
        return f"recording keeps the bits of {len(steady)} results: the loss and gradients{unsteady}"

    @torch.no_grad()
    def graph(self) -> str:
        model, tokens = self._model()
        hidden, static = model.embedding(tokens), model.embedding(tokens).zero_()

        def replayed() -> torch.Tensor:
            graph = self._runtime.NPUGraph() if self._device.type == "npu" else self._runtime.CUDAGraph()
            with self._runtime.graph(graph):
                output: torch.Tensor = model.blocks(static)
            static.copy_(hidden)
            graph.replay()
            return output.cpu()

        with npu_probe.capture(model, self._folder / "eager"):
            model.blocks(static.copy_(hidden)).cpu()
        plain = replayed()
        with npu_probe.capture(model, self._folder / "graph"):
            recorded = replayed()
        _require_whole(self._folder / "graph")
        if not torch.equal(plain, recorded):
            raise CheckError("recording changes the result of a replay")
        result = npu_probe.compare(self._folder / "graph", self._folder / "eager")
        if not result.passed:
            raise CheckError(f"the records of a replay differ from those of an eager call.\n{result}")
        return f"recording keeps the bits of a replay, and its records against an eager call's are: {result.verdict}"

    def following(self) -> str:
        target, reference = self._folder / "target", self._folder / "reference"
        for is_faulty, expected in ((False, []), (True, [runs.FAULTY_MODULE])):
            runs.record(target, reference, self._device, self._half, is_faulty)
            result = npu_probe.compare(target, reference)
            if [each.module for each in result.culprits] != expected or result.passed == is_faulty:
                raise CheckError(f"the {'faulty' if is_faulty else 'healthy'} model gets this verdict.\n{result}")
        return f"against float32 on the CPU, the healthy model passes, and the bug is found in {runs.FAULTY_MODULE}"

    def overhead(self) -> str:
        width = WIDTH
        while True:
            model, tokens = self._model(width)
            plain = self._seconds(model, tokens)
            if plain >= _BUSY_STEP or width >= _WIDEST:
                break
            width *= 2
        ratios = []
        for level in ("L0", "mix"):
            with npu_probe.capture(model, self._folder / f"timed at {level}", level=level) as probe:
                ratios.append(f"{self._seconds(model, tokens, probe) / plain:.2f} at {level}")
        step = f"{plain * 1e3:.0f} ms, width {width}, {tokens.numel()} tokens"
        return f"times the plain training step ({step}): {', '.join(ratios)}"

    def _seconds(self, model: Transformer, tokens: torch.Tensor, probe: npu_probe.Probe | None = None) -> float:
        """The median, after one step that warms up. It includes writing the step's records."""
        times = []
        for _ in range(1 + _REPEATS):
            model.zero_grad()
            began = time.perf_counter()
            model(tokens).backward()
            if probe is not None:
                probe.step()
                probe.flush()
            self._runtime.synchronize()
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    def _model(self, width: int = WIDTH) -> tuple[Transformer, torch.Tensor]:
        torch.manual_seed(0)
        model, tokens = Transformer(width), torch.randint(VOCABULARY, (4, width + 1))
        return model.to(self._device, self._half), tokens.to(self._device)


def _require_whole(folder: Path) -> None:
    """The check `summaries` tells of a chip that gives no fingerprints."""
    dump = npu_probe.load(folder)
    if any(NO_FINGERPRINT not in each for each in dump.warnings) or not dump.complete:
        raise CheckError(f"the dump is not whole: {' '.join(dump.warnings)}")


def main(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        each = Checkup(name, Path(folder))
        if checkup.report({"device": each.choose_device}):
            checks = (each.summary_path, each.summaries, each.eager, each.graph, each.following, each.overhead)
            checkup.report({check.__name__.replace("_", " "): check for check in checks})


if __name__ == "__main__":
    main(sys.argv[1])
