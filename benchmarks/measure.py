"""Measures one case: checks that our result equals each peer's, then times them all."""

from __future__ import annotations

import functools
import sys

import torch

from benchmarks.case import Case, Peer, Trial
from benchmarks.plugin_run import PluginRun
from benchmarks.targets import Result
from onnx2trt_plugins.compare.timing import Stopwatch


@functools.cache
def stopwatch() -> Stopwatch:
    """Its stream becomes torch's, as the default stream cannot be captured."""
    torch.set_grad_enabled(False)
    torch.cuda.set_stream(torch.cuda.Stream())
    return Stopwatch(torch.cuda.current_stream().cuda_stream)


def build(case: Case) -> Trial:
    stopwatch()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # else cases that share a function meet its limit on recompiling
    torch.manual_seed(0)
    return case.build()


def warm(case: Case) -> None:
    """Fills the compilers' caches on disk."""
    for peer in build(case).peers:
        if peer.slow:
            peer.run()


def time_peer(peer: Peer) -> float:
    """The better of its time as it is and its time in a CUDA graph."""
    plain = stopwatch().time(lambda _: peer.run())
    if not peer.graph:
        return plain
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        peer.run()
    finally:
        graph.capture_end()
    return min(plain, stopwatch().time(lambda _: graph.replay()))


def measure(case: Case, quick: bool) -> Result:
    watch = stopwatch()
    trial = build(case)
    ours = PluginRun(trial.op, trial.inputs)
    outputs = ours.results()
    peers = [peer for peer in trial.peers if not (quick and peer.slow)]
    for peer in peers:
        theirs = peer.run()
        if peer.check:
            try:
                peer.check(outputs, theirs)
            except AssertionError as error:
                raise AssertionError(f"our result differs from {peer.name}'s: {error}") from error
        del theirs
    moved = trial.floor_bytes
    if moved is None:
        moved = sum(x.nbytes for x in (*ours.inputs, *outputs))
    result: Result = {
        "case": case.name,
        "batch": case.batch,
        "op": type(trial.op).__name__,
        "gpu": torch.cuda.get_device_name(),
        "ours_us": round(min(watch.time(ours.enqueue), watch.time_graph(ours.enqueue)), 2),
        "floor_us": round(moved / watch.bytes_per_us, 2),
        "launch_us": round(watch.launch_us, 2),
        "peers": {peer.name: round(time_peer(peer), 2) for peer in peers},
    }
    limit = case.target.limit(result)
    result["target"] = case.target.text
    result["target_us"] = limit and round(limit, 2)
    result["met"] = None if limit is None else result["ours_us"] <= limit
    return result
