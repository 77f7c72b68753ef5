"""GPU time by CUDA events: the median of several runs, each after the L2 cache is flushed."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from ctypes import c_size_t, c_void_p

from onnx2trt_plugins.compare.host import binding, cuda

Enqueue = Callable[[int], object]
"""Launches work on the stream with this handle."""

# Runs are queued a few at a time. Behind a queue of more than eight, an H200 takes 1 µs longer
# from event to event, which would favour work that is slow to launch.
_RUNS_A_ROUND = 5
_MAX_ROUNDS = 15
_BUDGET_US = 20_000
_COPY_BYTES = 1 << 30


class Stopwatch:
    """Times work on one stream, in µs."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self._zeros = cuda.Buffer(max(4 * cuda.l2_cache_bytes(), 256 << 20))
        cuda.fill(self._zeros.address, 0, self._zeros.size, stream)
        self._events = [(cuda.Event(), cuda.Event()) for _ in range(_RUNS_A_ROUND)]

    def time(self, enqueue: Enqueue) -> float:
        enqueue(self.stream)
        times = self._round(enqueue)
        while sum(times) < _BUDGET_US and len(times) < _MAX_ROUNDS * _RUNS_A_ROUND:
            times += self._round(enqueue)
        return statistics.median(times)

    def time_graph(self, enqueue: Enqueue) -> float:
        """The time of the same work, replayed from a CUDA graph."""
        enqueue(self.stream)  # loading a kernel is not allowed during capture
        return self.time(cuda.Graph(enqueue).launch)

    @functools.cached_property
    def launch_us(self) -> float:
        """The time of a graph that holds one empty kernel."""
        return self.time_graph(lambda stream: binding.call("LaunchNothing", c_void_p(stream)))

    @functools.cached_property
    def bytes_per_us(self) -> float:
        """Bytes read plus bytes written by a large copy."""
        size = min(_COPY_BYTES, cuda.free_memory() // 4)
        source, target = cuda.Buffer(size), cuda.Buffer(size)
        cuda.fill(source.address, 0xA7, size, self.stream)
        return 2 * size / self.time(functools.partial(cuda.copy, int(target), int(source), size))

    def _round(self, enqueue: Enqueue) -> list[float]:
        self._flush()  # a head start, so that the GPU does not wait for this loop
        for start, end in self._events:
            self._flush()
            start.record(self.stream)
            enqueue(self.stream)
            end.record(self.stream)
        return [end.microseconds_since(start) for start, end in self._events]

    def _flush(self) -> None:
        """By reading: writing would leave dirty lines, which the timed work pays to write back."""
        memory = c_void_p(self._zeros.address), c_size_t(self._zeros.size)
        binding.call("ReadZeros", *memory, c_void_p(self.stream))
