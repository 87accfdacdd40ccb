"""The front ends that onnxruntime-training had."""

from torch_ort.training import amp, optim
from torch_ort.training._gradient_graph import export_gradient_graph
from torch_ort.training._graph_builder import OrtModuleGraphBuilder
from torch_ort.training._graph_config import (
    GraphInfo,
    GraphTransformerConfiguration,
    OrtModuleGraphBuilderConfiguration,
)
from torch_ort.training._log import LogLevel
from torch_ort.training._module import DebugOptions, ORTModule
from torch_ort.training._options import ORTTrainerOptions
from torch_ort.training._step_info import TrainStepInfo
from torch_ort.training._trainer import ORTTrainer
from torch_ort.training.checkpoint import load_checkpoint_to_model

__all__ = [
    "DebugOptions",
    "GraphInfo",
    "GraphTransformerConfiguration",
    "LogLevel",
    "ORTModule",
    "ORTTrainer",
    "ORTTrainerOptions",
    "OrtModuleGraphBuilder",
    "OrtModuleGraphBuilderConfiguration",
    "TrainStepInfo",
    "amp",
    "export_gradient_graph",
    "load_checkpoint_to_model",
    "optim",
]
