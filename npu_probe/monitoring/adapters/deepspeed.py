"""DeepSpeed. A step is the engine's update, during which the inner optimizer runs once for each group of masters."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from npu_probe.errors import ConfigError
from npu_probe.monitoring.adapters.base import Adapter, Listener, Part, Piece, Scale
from npu_probe.monitoring.adapters.deepspeed_layout import LAYOUTS, Layout, Master, without_masters
from npu_probe.monitoring.adapters.hooks import report_accumulated, walk
from npu_probe.recording.naming import class_name, innermost
from npu_probe.recording.shims import internals
from npu_probe.recording.shims.patches import wrap


def _engines(objects: Callable[[], Iterable[object]]) -> list[Any]:
    """Those that train. `isinstance` would run other objects' `__class__` properties."""
    kind = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    found: list[Any] = [] if kind is None else [each for each in objects() if issubclass(type(each), kind)]
    alive = (engine for engine in found if not vars(engine).get("_destroyed"))
    return [engine for engine in alive if vars(engine).get("basic_optimizer") is not None]


def _owns(engine: Any, given: Any) -> bool:
    own = (engine, engine.module, engine.optimizer, engine.basic_optimizer, engine.client_optimizer)
    # Accelerate puts a wrapper of its own around DeepSpeed's.
    return any(each is given or each is getattr(given, "optimizer", None) for each in own if each is not None)


class DeepSpeedAdapter(Adapter):
    """Its `optimizer` is the engine."""

    def __init__(self, models: Sequence[nn.Module], engines: Sequence[Any]) -> None:
        super().__init__(models, engines[0])
        self._others = [class_name(innermost(engine.module)) for engine in engines[1:]]

    @classmethod
    def claim(cls, models: Sequence[nn.Module], optimizer: Any) -> Adapter | None:
        given = [*models] if optimizer is None else [*optimizer] if isinstance(optimizer, list | tuple) else [optimizer]

        def owners(engines: list[Any]) -> list[Any]:
            found = (next((engine for engine in engines if _owns(engine, each)), None) for each in given)
            return list({id(engine): engine for engine in found if engine is not None}.values())

        # Neither the module nor the optimizer points back at the engine.
        engines = owners(_engines(lambda: [*given, *models])) or owners(_engines(gc.get_objects))
        if not engines and any(type(each).__module__.startswith("deepspeed.runtime.") for each in given):
            raise ConfigError("The DeepSpeed engine of this optimizer was not found. Give the engine as `model`.")
        return cls(models, engines) if engines else None

    @classmethod
    def outermost(cls, alive: Sequence[object]) -> object | None:
        """The largest comes first, so that every rank picks the same."""

        def size(engine: Any) -> int:
            return sum(getattr(p, "ds_numel", p.numel()) for p in engine.module.parameters() if p.requires_grad)

        return sorted(_engines(lambda: alive), key=size, reverse=True) or None

    def modules(self) -> Iterable[tuple[str, nn.Module]]:
        return walk(self.optimizer.module)

    def install(self, listener: Listener, undo: contextlib.ExitStack) -> None:
        engine = self.optimizer
        if self._others:
            listener.warn(
                f"A monitor follows one DeepSpeed engine, here that of {class_name(innermost(engine.module))}. "
                f"For {', '.join(self._others)}, call `monitor` with that engine and another folder."
            )
        if engine.mp_world_size > getattr(engine, "num_stages", 1) or engine.has_moe_layers:
            listener.warn(
                "DeepSpeed gives one name to different experts or tensor-parallel slices. Each rank records its own, "
                "but figures that are merged across ranks take them for replicas."
            )
        _Steps(engine, listener).install(undo)


class _Steps:
    def __init__(self, engine: Any, listener: Listener) -> None:
        self.engine, self.outer, self.inner, self.listener = engine, engine.optimizer, engine.basic_optimizer, listener
        self.layout = self._known_layout()
        self.masters = functools.cache(self._masters)  # for one step, since groups may be added
        self.used: set[int] = set()  # the parameters that backward has reached in this step
        self.waiting = False  # in a step whose gradients the inner optimizer has not been given
        self.skipped: bool | torch.Tensor = True
        self.scale: Scale = 1.0

    def _known_layout(self) -> Layout | None:
        if self.outer is self.inner:
            return Layout(lambda inner: without_masters(p for group in inner.param_groups for p in group["params"]))
        # The legacy paths give the kernel its gradients as arguments.
        if not any(getattr(self.outer, f"fused_{kernel}_legacy", False) for kernel in ("adam", "lamb")):
            with contextlib.suppress(KeyError, AttributeError):  # another release may name things otherwise
                layout = LAYOUTS[type(self.outer).__name__]
                list(layout.masters(self.outer))
                if all(hasattr(self.outer, method) for method in (layout.discards, layout.ready) if method):
                    return layout
        self.listener.warn(
            f"The layout of DeepSpeed's {type(self.outer).__name__} is not known, so its state is not recorded: only "
            "the parameters, and unclipped gradients if it leaves them in `.grad`."
        )
        return None

    def _masters(self) -> dict[int, Master]:
        found = self.layout.masters(self.outer) if self.layout else without_masters(self.engine.module.parameters())
        return {id(master.tensor): master for master in found}

    def install(self, undo: contextlib.ExitStack) -> None:
        # The engine's `step` runs for each micro-batch, and the pipeline engine does not use it.
        wrap(self.engine, "_take_model_step", self._step, undo)
        if self.layout:
            for inner in (self.inner, getattr(self.outer, "backup_optimizer", None)):  # ZeRO-3's partial offload
                if inner is not None:
                    wrap(inner, "step", functools.partial(self._update, inner), undo)
            wrap(self.engine if self.outer is self.inner else self.outer, self.layout.discards, self._discard, undo)
            if self.layout.ready:
                wrap(self.outer, self.layout.ready, self._ready, undo)
        parameters = [p for p in innermost(self.engine.module).parameters() if p.requires_grad]
        if self.engine.zero_optimization() or type(self.outer).__name__ == "BF16_Optimizer":
            for parameter in parameters:
                undo.callback(parameter.register_hook(self._on_gradient(parameter)).remove)
        elif self.listener.wants("local_grad"):
            report_accumulated(parameters, self.listener, undo)

    def _on_gradient(self, parameter: nn.Parameter) -> Callable[[torch.Tensor | None], None]:
        """DeepSpeed's own hooks take `.grad` away before a later one sees it, so this gets one micro-batch's share."""
        is_wanted = self.listener.wants("local_grad")

        def with_earlier(grad: torch.Tensor) -> torch.Tensor:
            if self.engine.zero_optimization_partition_gradients():  # stages 2 and 3 have reduced the earlier ones
                return grad
            homes = ("_hp_grad",) if type(self.outer).__name__ == "BF16_Optimizer" else ("grad_accum", "grad")
            earlier = next((held for home in homes if (held := getattr(parameter, home, None)) is not None), None)
            return grad if earlier is None else earlier.view(grad.shape) + grad

        @internals.hide_from_dynamo(callees_too=True)
        def hook(grad: torch.Tensor | None) -> None:
            if grad is not None and not torch.compiler.is_compiling():
                self.used.add(id(parameter))
                if is_wanted:
                    self.listener.before_reduction(lambda: [Part(parameter, with_earlier(grad))])

        return hook

    def _is_absent(self, parameter: nn.Parameter) -> bool:
        """DeepSpeed fills in zeros. Only ZeRO needs all ranks to use the same parameters, leaf modules apart, so only
        there can one rank tell. If backward reached none, it ran before we began or was compiled by DeepSpeed."""
        in_lockstep = self.layout is not None and self.layout.ready and not hasattr(parameter, "ds_z3_leaf_module")
        return bool(in_lockstep and self.used) and id(parameter) not in self.used

    def _present(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        return (piece._replace(grad=None) if self._is_absent(piece.parameter) else piece for piece in pieces)

    def _loss_scale(self) -> Scale:
        scaler = getattr(self.engine, "torch_autocast_z0_gradscaler", None)
        scaler = scaler or getattr(self.outer, "torch_autocast_gradscaler", None)
        if scaler is not None and (scale := internals.loss_scale(scaler)) is not None:
            with internals.unobserved():
                return scale.clone()  # the step writes to it
        return getattr(self.outer, "loss_scale", None) or 1.0

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.scale, self.waiting, self.skipped = self._loss_scale(), True, True
        try:
            if self.layout is None:
                self.listener.before_update(self._unapplied, self.scale)
            elif self.layout.ready is None:
                self._before_clipping()
            result = step(*args, **kwargs)
            if self.layout is None:
                self.skipped = bool(getattr(self.outer, "overflow", False))
                self.listener.after_update(self._unapplied)
        finally:
            self.waiting = False
            self.used.clear()
            self.masters.cache_clear()
        self.listener.end_step(self.skipped, self.scale)
        return result

    def _before_clipping(self) -> None:
        def gradients() -> Iterator[Part]:
            for master in self.masters().values():
                yield from (part for part in master.parts() if not self._is_absent(part.parameter))

        if self.engine.gradient_clipping() > 0:
            self.listener.before_clipping(gradients, self.scale)

    def _ready(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.waiting:
            self._before_clipping()
        return method(*args, **kwargs)

    def _unapplied(self) -> Iterator[Piece]:
        """With the gradients as reduction left them."""
        for master in self.masters().values():
            state = self.inner.state.get(master.tensor, {}) if self.layout else {}
            yield from self._present(master.pieces(master.reduced(), state, {}))

    def _discard(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.waiting and getattr(self.outer, "overflow", True):
            self.waiting = False
            # Without a wrapper, torch's scaler has unscaled them in place.
            self.listener.before_update(self._unapplied, 1.0 if self.outer is self.inner else self.scale)
        return method(*args, **kwargs)

    def _update(self, inner: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def pieces() -> Iterator[Piece]:
            # ZeRO has left only those masters in the groups whose turn it is.
            for group in inner.param_groups:
                for tensor in group["params"]:
                    if master := self.masters().get(id(tensor)):
                        yield from self._present(master.pieces(master.received(), inner.state.get(tensor, {}), group))

        # A kernel may unscale as it reads: DeepSpeedCPUAdam multiplies by an argument, torch's divide by an attribute.
        scale = getattr(inner, "grad_scale", None)
        if scale is None:
            scale = 1 / factor if (factor := kwargs.get("grad_scale", 1.0)) else float("inf")
        self.waiting, self.skipped = False, getattr(inner, "found_inf", False)
        self.listener.before_update(pieces, scale)
        result = step(*args, **kwargs)
        self.listener.after_update(pieces)
        return result
