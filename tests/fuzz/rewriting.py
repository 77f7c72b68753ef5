"""Rewrites a program in memory, and tells which passes and which evidence that took."""

import functools
import sys
from dataclasses import replace

from onnx2trt_plugins.model.io.importer import from_proto
from onnx2trt_plugins.model.profiles import ShapeRange
from onnx2trt_plugins.passes.evidence import Equivalence
from onnx2trt_plugins.passes.manager import KeepsFacts, Refresh, Repeat
from onnx2trt_plugins.passes.options import RewriteOptions
from onnx2trt_plugins.passes.pipeline import PASSES, rewrite_model
from tests.fuzz.fragments.foreign import with_plugin_nodes
from tests.fuzz.program import copied


def load(proto):
    return from_proto(copied(proto))


def rewrite(program):
    """The new model, the passes that edited it, and the equivalences that edits rested on."""
    passes, contexts = set(), []

    def watch(run):
        def watched(ctx):
            contexts[:], edits = [ctx], ctx.edits
            if not run.applies(ctx):
                _check_idle(run, ctx)
            run(ctx)
            if ctx.edits != edits:
                passes.add(_name(run))

        return watched

    profile = {name: ShapeRange(*map(tuple, shapes)) for name, shapes in program.profile.items()}
    options = RewriteOptions([profile] if profile else [], **program.options)
    first = replace(program, profile=program.earlier, earlier={})
    model = load(rewrite(first)[0] if program.earlier else with_plugin_nodes(program.model))
    rewrite_model(model, options, _wrapped(PASSES, watch))
    used = {name for evidence, name in equivalences().items() if evidence in contexts[0].evidence}
    return model.to_proto(), passes, used


def _check_idle(skipped, ctx):
    """The table may skip a pass only where it has nothing to do or to say."""
    before = ctx.edits, len(ctx.findings)
    skipped.function(ctx)
    assert (ctx.edits, len(ctx.findings)) == before, f"the table skips {_name(skipped)}"


def _wrapped(steps, wrap):
    result = []
    for step in steps:
        if isinstance(step, Repeat):
            result.append(Repeat(*_wrapped(step.steps, wrap), state=step.state))
        elif isinstance(step, KeepsFacts):
            result.append(KeepsFacts(wrap(step.run)))
        else:
            result.append(step if isinstance(step, Refresh) else wrap(step))
    return result


def _name(step):
    run = step.function
    return f"{run.__module__.rpartition('.')[2]}.{run.__name__}"


def pass_names():
    names = []
    _wrapped(PASSES, lambda run: names.append(_name(run)))
    return list(dict.fromkeys(names))


@functools.cache
def equivalences():
    """The name of each Equivalence that a pass declares."""
    pass_names()  # imports them all
    modules = [m for name, m in sys.modules.items() if name.startswith("onnx2trt_plugins.passes")]
    members = (item for module in modules for item in vars(module).items())
    return {value: name for name, value in members if isinstance(value, Equivalence)}
