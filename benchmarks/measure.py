"""Measures one case: checks that our result equals each peer's, then times them all."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from benchmarks.case import Case, Peer, Trial
from benchmarks.plugin_run import PluginRun
from benchmarks.targets import Result
from onnx2trt_plugins.compare.host import cuda
from onnx2trt_plugins.compare.host.timing import Stopwatch

_COPY_BYTES = 1 << 30
PROFILED = "torchvision"
"""This peer mostly waits for Python, so its kernels' own time counts as a further peer."""


@functools.cache
def stopwatch() -> Stopwatch:
    """Its stream becomes torch's, as the default stream cannot be captured."""
    torch.set_grad_enabled(False)
    torch.cuda.set_stream(torch.cuda.Stream())
    return Stopwatch(torch.cuda.current_stream().cuda_stream)


@functools.cache
def bytes_per_us() -> float:
    """Bytes read plus bytes written by a large copy."""
    watch, size = stopwatch(), min(_COPY_BYTES, cuda.free_memory() // 4)
    source, target = cuda.Buffer(size), cuda.Buffer(size)
    cuda.fill(source.address, 0xA7, size, watch.stream)
    return 2 * size / watch.time(functools.partial(cuda.copy, int(target), int(source), size))


def build(case: Case) -> Trial | Sequence[Trial]:
    stopwatch()
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # else cases that share a function meet its limit on recompiling
    torch.cuda.empty_cache()  # what earlier cases left would starve the profiler's process
    torch.manual_seed(0)
    return case.build()


def stages_of(case: Case) -> Sequence[Trial]:
    built = build(case)
    return [built] if isinstance(built, Trial) else built


def warm(case: Case) -> None:
    """Fills the compilers' caches on disk."""
    for trial in stages_of(case):
        for peer in trial.peers:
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


def check(trial: Trial, outputs: list[torch.Tensor]) -> None:
    for peer in trial.peers:
        theirs = peer.run()
        if peer.check:
            try:
                peer.check(outputs, theirs)
            except AssertionError as error:
                op = type(trial.op).__name__
                raise AssertionError(f"{op} differs from {peer.name}: {error}") from error


def floor_bytes(trial: Trial, run: PluginRun) -> int:
    if trial.floor_bytes is not None:
        return trial.floor_bytes
    return sum(x.nbytes for x in (*run.inputs, *run.outputs()))


def joined_peers(trials: Sequence[Trial]) -> Iterator[Peer]:
    """For each name, one peer that runs all the stages of that name."""
    stages: dict[str, list[Peer]] = {}
    for peer in (peer for trial in trials for peer in trial.peers):
        stages.setdefault(peer.name, []).append(peer)
    for name, peers in stages.items():
        run = functools.partial(lambda peers: [peer.run() for peer in peers], peers)
        yield Peer(name, run, graph=all(peer.graph for peer in peers))


def measure(case: Case, quick: bool) -> Result:
    watch = stopwatch()
    trials = [
        replace(trial, peers=[peer for peer in trial.peers if not (quick and peer.slow)])
        for trial in stages_of(case)
    ]
    runs = [PluginRun(trial.op, trial.inputs) for trial in trials]

    def enqueue(stream: int) -> None:
        for run in runs:
            run.enqueue(stream)

    replay = cuda.Graph(enqueue)
    replay.launch(watch.stream)
    for trial, run in zip(trials, runs, strict=True):
        check(trial, run.outputs())
    result: Result = {
        "case": case.name,
        "batch": case.batch,
        "op": type(trials[0].op).__name__ if len(trials) == 1 else "all",
        "gpu": torch.cuda.get_device_name(),
        "ours_us": round(min(watch.time(enqueue), watch.time(replay.launch)), 2),
        "floor_us": round(sum(map(floor_bytes, trials, runs)) / bytes_per_us(), 2),
        "launch_us": round(watch.launch_us, 2),
        "peers": {peer.name: round(time_peer(peer), 2) for peer in joined_peers(trials)},
    }
    if learned := trials[0].learned_layers:
        learned()  # cuDNN cannot start up during a capture
        result["learned_us"] = round(time_peer(Peer("learned layers", learned)), 2)
    return result


def kernel_time(case: Case) -> float:
    """The sum of the peer's kernels, without the waits for Python between them."""
    (peer,) = (peer for peer in joined_peers(stages_of(case)) if peer.name == PROFILED)
    peer.run()
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        peer.run()
        torch.cuda.synchronize()
    times = [
        event.time_range.elapsed_us()
        for event in profile.events()
        if event.device_type.name == "CUDA" and not event.name.startswith(("Memcpy", "Memset"))
    ]
    if not times:
        raise RuntimeError("the profiler saw no kernel")
    return round(sum(times), 2)
