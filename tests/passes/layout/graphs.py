"""Models that hold plugin nodes already."""

import onnx_graphsurgeon as gs

from onnx2trt_plugins.model.builder import Builder
from onnx2trt_plugins.model.graph import Names
from onnx2trt_plugins.model.model import Model


def model_of(write, **feeds):
    """`write` gets a Builder and a tensor like each feed, and gives the outputs."""
    inputs = [gs.Variable(name, x.dtype, x.shape) for name, x in feeds.items()]
    graph = gs.Graph(inputs=inputs, opset=18)
    b = Builder(Model(graph, 18, Names(feeds)))
    for tensor in write(b, *inputs):
        output, fact = b.Identity(tensor), b.facts[tensor]
        output.dtype, output.shape = fact.dtype, [None] * fact.rank
        graph.outputs.append(output)
    graph.nodes = b.nodes
    return b.model.to_proto()
