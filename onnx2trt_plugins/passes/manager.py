"""Runs a table of passes. It alone invalidates facts and normalizes between them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from onnx2trt_plugins.passes.canonicalize.normalize import normalize
from onnx2trt_plugins.passes.context import Context

Run = Callable[[Context], None]


class Pass:
    """The function `apply` of a module in `passes`, or `module:function`.

    It runs only on a model that holds one of `ops`, with `option` given and where `when` holds.
    Only then is it imported: importing all passes takes longer than most rewrites.
    """

    def __init__(
        self, name: str, *ops: str, option: str = "", when: Callable[[Context], bool] | None = None
    ) -> None:
        self._module, _, self._function = name.partition(":")
        self._ops, self._option, self._when = ops, option, when

    @property
    def function(self) -> Run:
        module = importlib.import_module(f"{__package__}.{self._module}")
        return getattr(module, self._function or "apply")

    def applies(self, ctx: Context) -> bool:
        if self._ops and ctx.ops.isdisjoint(self._ops):
            return False
        if self._option and not getattr(ctx.options, self._option):
            return False
        return self._when is None or self._when(ctx)

    def __call__(self, ctx: Context) -> None:
        if self.applies(ctx):
            self.function(ctx)


@dataclass(frozen=True)
class KeepsFacts:
    """A pass after which the next one may work with the same facts and the graph as it is.

    Inferring a whole detector's facts again costs more than most passes do.
    """

    run: Run


class Repeat:
    """Steps that run again until a round leaves `state` as it was; by default, makes no edit."""

    def __init__(
        self, *steps: Step, state: Callable[[Context], Hashable] = lambda ctx: ctx.edits
    ) -> None:
        self.steps, self.state = steps, state


@dataclass(frozen=True)
class Refresh:
    """Infer all facts anew and normalize, if `when` says that the next passes need it."""

    when: Callable[[Context], bool]


Step = Run | KeepsFacts | Repeat | Refresh


def run_passes(ctx: Context, steps: Iterable[Step]) -> None:
    """Each pass gets the graph sorted, and without unused nodes."""
    for step in steps:
        ctx.cleanup()
        if isinstance(step, Repeat):
            _repeat(ctx, step)
        elif isinstance(step, Refresh):
            if step.when(ctx):
                refresh(ctx)
        elif isinstance(step, KeepsFacts):
            step.run(ctx)
        else:
            edits = ctx.edits
            step(ctx)
            if ctx.edits != edits:
                refresh(ctx)


def refresh(ctx: Context) -> None:
    """Infer all facts anew, and normalize with them."""
    ctx.invalidate()
    normalize(ctx)


def _repeat(ctx: Context, group: Repeat) -> None:
    """What a round declines or keeps counts only if it is the last: the next may get further."""
    findings = ctx.findings
    while True:
        before, ctx.findings = group.state(ctx), []
        run_passes(ctx, group.steps)
        stable = group.state(ctx) == before
        findings += [f for f in ctx.findings if stable or f.action not in ("kept", "declined")]
        if stable:
            ctx.findings = findings
            return
