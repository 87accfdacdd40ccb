"""The front ends that onnxruntime-training had."""

import sys

from torch_ort.training import amp, optim
from torch_ort.training._log import LogLevel
from torch_ort.training._module import DebugOptions, ORTModule
from torch_ort.training.checkpoint import load_checkpoint_to_model
from torch_ort.training.graphs._gradient_graph import export_gradient_graph
from torch_ort.training.graphs._graph_builder import OrtModuleGraphBuilder
from torch_ort.training.graphs._graph_config import (
    GraphInfo,
    GraphTransformerConfiguration,
    OrtModuleGraphBuilderConfiguration,
)
from torch_ort.training.trainer._options import ORTTrainerOptions
from torch_ort.training.trainer._step_info import TrainStepInfo
from torch_ort.training.trainer._trainer import ORTTrainer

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

# A migration: stored objects, such as pickled options, may name these modules as if they were
# directly in this package.
sys.modules.update(
    {
        f"{__name__}.{name.rpartition('.')[2]}": module
        for name, module in list(sys.modules.items())
        if name.startswith((f"{__name__}.trainer.", f"{__name__}.graphs."))
    }
)
