"""Every op under what a server does to it: many contexts, many shapes, and CUDA graphs."""

import ctypes
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from onnx2trt_plugins.compare import host
from onnx2trt_plugins.compare.host import cuda
from onnx2trt_plugins.ops import OPS
from onnx2trt_plugins.ops.base import OWN_WORKSPACE_ATTRIBUTE
from tests.gpu.agreement import assert_same
from tests.gpu.conftest import SANITIZING
from tests.plugins import scenarios
from tests.plugins.scenarios import SIZES

pytestmark = pytest.mark.parametrize("name", OPS)


@functools.cache
def expected(name, size):
    """From a plugin that has done nothing else."""
    return host.run_node(scenarios.defined(name).node, scenarios.inputs(name, size))


def runs_in_one_context(name, plugin):
    """As in TensorRT, all calls share one workspace, sized for the largest shapes."""
    largest = host.DeviceRun(plugin, scenarios.inputs(name, SIZES[-1]))
    runs = {
        size: host.DeviceRun(plugin, scenarios.inputs(name, size), workspace_of=largest)
        for size in SIZES[:-1]
    }
    return {**runs, SIZES[-1]: largest}


def check(name, runs):
    for size, run in runs.items():
        assert_same(run.results(), expected(name, size))


def test_the_reference_results_agree_with_the_body(name):
    for size in SIZES:
        body = scenarios.defined(name).run_body(scenarios.inputs(name, size))
        assert_same(expected(name, size), body, atol=1e-3, rtol=1e-4)


def test_four_contexts_run_on_four_streams_at_once(name):
    plugin = host.Plugin(scenarios.defined(name).node)
    contexts = [runs_in_one_context(name, plugin.clone()) for _ in range(4)]
    streams = [cuda.Stream() for _ in contexts]
    start = threading.Barrier(len(contexts))
    # initcheck can miss a first write while other threads launch, so the first calls go alone.
    if SANITIZING:
        for runs in contexts:
            for run in runs.values():
                run.enqueue()
        cuda.synchronize()

    def serve(index):
        start.wait()
        for size in random.Random(index).sample(SIZES, len(SIZES)) * 5:
            contexts[index][size].enqueue(streams[index].handle)

    with ThreadPoolExecutor(len(contexts)) as pool:
        list(pool.map(serve, range(len(contexts))))
    for runs in contexts:
        check(name, runs)


def test_a_cuda_graph_replays_from_dirty_memory(name):
    runs = runs_in_one_context(name, host.Plugin(scenarios.defined(name).node))
    graphs = [cuda.Graph(run.enqueue) for run in runs.values()]
    stream = cuda.Stream()
    for _ in range(2):
        for run in runs.values():
            run.poison()
        for graph in graphs * 2:
            graph.launch(stream.handle)
        check(name, runs)


class HeapInfo(ctypes.Structure):
    _fields_ = (
        ("others", ctypes.c_size_t * 7),
        ("used", ctypes.c_size_t),
        ("free", ctypes.c_size_t * 2),
    )


def heap_bytes():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapInfo
    return mallinfo2().used


def allocation_number():
    """Makes a device allocation and gives its serial number within this process.

    The GPU's free memory would not do: other processes change it.
    """
    buffer_id, probe, number = 7, cuda.Buffer(1), ctypes.c_uint64()
    ask = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    assert ask(ctypes.byref(number), buffer_id, ctypes.c_uint64(probe.address)) == 0
    return number.value


@pytest.mark.unsanitized
def test_ten_thousand_calls_give_equal_results_in_constant_memory(name):
    runs = runs_in_one_context(name, host.Plugin(scenarios.defined(name).node))
    stream, order = cuda.Stream(), random.Random(0)

    def thousand_calls():
        for run in runs.values():
            run.poison()
        for run in order.choices(list(runs.values()), k=1000):
            run.enqueue(stream.handle)
        check(name, runs)

    thousand_calls()  # loads the kernels
    heap, allocations = heap_bytes(), allocation_number()
    for _ in range(10):
        thousand_calls()
    assert allocation_number() == allocations + 1
    assert heap_bytes() - heap < 100_000  # the smallest leak, 32 bytes a call, is over 300,000


def with_workspace(name, own):
    node = onnx.NodeProto()
    node.CopyFrom(scenarios.defined(name).node)
    (attribute,) = (each for each in node.attribute if each.name == OWN_WORKSPACE_ATTRIBUTE)
    attribute.i = own
    return host.Plugin(node)


@pytest.mark.parametrize("own_workspace", [0, 1])
def test_enqueue_needs_no_earlier_shape_change(name, own_workspace):
    plugin = with_workspace(name, own_workspace)
    runs = {size: host.DeviceRun(plugin, scenarios.inputs(name, size)) for size in SIZES}
    for run in runs.values():
        plugin._context.shapes = run.call._tensors  # so that the host skips onShapeChange
        run.enqueue()
    check(name, runs)


def runs_with_own_workspace(name):
    plugin = with_workspace(name, 1)
    runs = {size: host.DeviceRun(plugin, scenarios.inputs(name, size)) for size in SIZES}
    assert not any(run.call.workspace_bytes for run in runs.values())
    return runs


def capture_and_launch(runs, stream):
    for graph in [cuda.Graph(run.enqueue) for run in runs.values()]:
        graph.launch(stream.handle)


def test_an_own_workspace_grows_with_the_shapes_also_during_a_capture(name):
    runs, stream = runs_with_own_workspace(name), cuda.Stream()
    capture_and_launch(runs, stream)
    check(name, runs)


@pytest.mark.unsanitized  # compute-sanitizer itself allocates for each launch
def test_an_own_workspace_is_reused(name):
    runs, stream = runs_with_own_workspace(name), cuda.Stream()
    capture_and_launch(runs, stream)
    check(name, runs)
    allocations = allocation_number()
    for run in runs.values():
        run.enqueue(stream.handle)
    check(name, runs)
    assert allocation_number() == allocations + 1
