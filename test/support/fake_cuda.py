"""Traces cpu tensors as if they were on a GPU, and runs the graphs on cuda-host.

PyTorch picks ops and strides by device while it traces. This shows the compiler those choices.
"""

import contextlib
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorConverter, FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_map_only

from torch_ort import compiler
from torch_ort._native import classes

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def run_backward(outputs, grads, _retain, create_graph, inputs, *_, **__):
    """`autograd.grad` without PyTorch's engine, which asks the driver for a stream."""
    nodes, waiting = set(), [get_gradient_edge(x).node for x in outputs]
    while waiting:
        if (node := waiting.pop()) and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    arrived = {}

    def send(node, slot, grad):
        if node is not None and grad is not None:
            expected = node._input_metadata[slot]
            grad = grad.sum_to_size(expected.shape).to(expected.dtype)
            arrived[node, slot] = arrived[node, slot] + grad if (node, slot) in arrived else grad

    with torch.set_grad_enabled(create_graph):
        for output, grad in zip(outputs, grads, strict=True):
            send(*get_gradient_edge(output)[:2], grad)
        for node in sorted(nodes, key=lambda node: -node._sequence_nr()):
            if node.next_functions:
                given = [arrived.get((node, slot)) for slot in range(len(node._input_metadata))]
                results = getattr(node, "apply", node)(*given)
                results = results if isinstance(results, tuple) else [results]
                for edge, result in zip(node.next_functions, results, strict=False):
                    send(*edge, result)
    return tuple(arrived.get(get_gradient_edge(x)[:2]) for x in inputs)


@contextlib.contextmanager
def fake_cuda():
    """Yields the ATen graphs that are compiled. Tensors without axes stay on the CPU."""
    graphs = []
    convert, partition = FakeTensorConverter.from_real_tensor, compiler.partition
    compiled_graph, engine = classes.CompiledGraph, torch.autograd._engine_run_backward
    lowering_class = classes.Lowering

    def convert_to_cuda(self, mode, real, *arguments, **keywords):
        fake = convert(self, mode, real, *arguments, **keywords)
        if real.dim() > 0 and fake.constant is None and fake.fake_device == CPU:
            fake.fake_device = CUDA
        return fake

    def on_the_host(device, executor):
        return (CPU, "cuda-host") if device.type == "cuda" else (device, executor)

    class LoweringForTheHost:
        def __init__(self, hints):
            self.native = lowering_class(hints)

        def __getattr__(self, name):
            return getattr(self.native, name)

        def call_kernel(self, *call):
            return self.native.call_kernel(*call[:-2], *on_the_host(*call[-2:]))

    def compile_for_the_host(lowering, returns, device, executor, freeze):
        return compiled_graph(lowering.native, returns, *on_the_host(device, executor), freeze)

    def partition_for_the_host(module, *arguments):
        graphs.append(module.graph)
        parts = partition(module, *arguments)
        for node in parts.graph.nodes:
            node.kwargs = tree_map_only(torch.device, lambda _: CPU, node.kwargs)
        parts.recompile()
        return parts

    def choose_engine(outputs, *arguments, **keywords):
        run = run_backward if any(x.is_cuda for x in outputs) else engine
        return run(outputs, *arguments, **keywords)

    with (
        mock.patch.object(torch.autograd, "_engine_run_backward", choose_engine),
        mock.patch.object(FakeTensorConverter, "from_real_tensor", convert_to_cuda),
        # Tracing keeps away from CUDA's driver only if it sees no accelerator, and "ort" is one.
        mock.patch.object(FakeTensorMode, "avoid_device_init", not torch.cuda.is_available()),
        # The tracer would really compute small constants, on the GPU.
        mock.patch.object(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1),
        mock.patch.object(classes, "Lowering", LoweringForTheHost, create=True),
        mock.patch.object(classes, "CompiledGraph", compile_for_the_host, create=True),
        mock.patch.object(compiler, "partition", partition_for_the_host),
    ):
        yield graphs
