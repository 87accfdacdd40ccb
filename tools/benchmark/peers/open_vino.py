"""OpenVINO's CPU plugin, with NNCF as its quantizer."""

from pathlib import Path

import openvino
import torch

from benchmark.cache import cached, fingerprint
from benchmark.peers.exported import Runner
from benchmark.precisions import FLOATS, GROUP_SIZE, Precision
from benchmark.workloads import Inputs, Workload


def _quantized(exported: Path, workload: Workload, precision: Precision) -> Path:
    examples = workload.calibration() if precision == "int8" else []

    def write(path: Path) -> None:
        import nncf

        model = openvino.Core().read_model(exported)
        if precision == "int8":
            model = nncf.quantize(
                model,
                nncf.Dataset([[x.numpy() for x in each] for each in examples]),
                subset_size=len(examples),
                model_type=None if workload.is_convolutional else nncf.ModelType.TRANSFORMER,
            )
        else:
            model = nncf.compress_weights(
                model,
                mode=nncf.CompressWeightsMode.INT4_SYM,
                group_size=GROUP_SIZE,
                all_layers=True,
                ignored_scope=nncf.IgnoredScope(types=["Gather"]),  # as the others leave embeddings
            )
        openvino.save_model(model, path, compress_to_fp16=False)

    calibration = fingerprint(x for each in examples for x in each)
    packages = "openvino", "nncf"
    return cached(f"{precision}.xml", write, packages, exported, calibration, GROUP_SIZE)


def load(exported: Path, workload: Workload, precision: Precision) -> Runner:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        # By default it computes in bfloat16 wherever the processor can.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        # With int4 weights, ONNX Runtime and llama.cpp also round the activations to int8.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": GROUP_SIZE if precision == "int4" else 0,
    }
    path = exported if precision in FLOATS else _quantized(exported, workload, precision)
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(inputs: Inputs) -> Inputs:
        results = request.infer([x.numpy() for x in inputs], share_inputs=True)
        return [torch.from_numpy(x) for x in results.to_tuple()]

    return run
