"""An ONNX Runtime session, on a file from its own optimizer and quantizers."""

from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from benchmark.cache import cached, fingerprint
from benchmark.peers.exported import Runner
from benchmark.precisions import GROUP_SIZE, Precision
from benchmark.workloads import Inputs, Workload

INT8_ACTIVATIONS = 4  # MatMulNBits's accuracy level


def _quantize_statically(source: Path, target: Path, examples: list[Inputs]) -> None:
    from onnxruntime import quantization

    names = [each.name for each in onnx.load(source).graph.input]
    feeds = (dict(zip(names, (x.numpy() for x in each), strict=True)) for each in examples)

    class Reader:
        def get_next(self) -> Any:
            return next(feeds, None)

    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    quantization.quantize_static(
        target, target, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def _quantize_dynamically(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        source,
        target,
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _quantize_to_int4(source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        str(source), block_size=GROUP_SIZE, is_symmetric=True, accuracy_level=INT8_ACTIVATIONS
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def _fused(exported: Path) -> Path:
    """With a transformer's attention, norms and activations as ONNX Runtime's fused ops."""

    def write(path: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(exported), opt_level=0).save_model_to_file(str(path))

    return cached("fused.onnx", write, ["onnxruntime"], exported)


def file_for(exported: Path, workload: Workload, precision: Precision) -> Path:
    source = exported if workload.is_convolutional else _fused(exported)
    if precision == "float32":
        return source
    examples = workload.calibration() if workload.is_convolutional else []

    def write(path: Path) -> None:
        if precision == "int4":
            _quantize_to_int4(source, path)
        elif workload.is_convolutional:
            _quantize_statically(source, path, examples)
        else:
            _quantize_dynamically(source, path)

    calibration = fingerprint(x for each in examples for x in each)
    return cached(f"{precision}.onnx", write, ["onnxruntime"], source, calibration, GROUP_SIZE)


def load(exported: Path, workload: Workload, precision: Precision) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = file_for(exported, workload, precision)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(inputs: Inputs) -> Inputs:
        feeds = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feeds)]

    return run
