"""What OrtModuleGraphBuilder is told, and what it tells."""

from dataclasses import dataclass, field

from torch_ort.training._log import LogLevel


@dataclass(slots=True)
class GraphTransformerConfiguration:
    """How far casts to half precision spread through a gradient graph."""

    propagate_cast_ops_level: int = -1
    propagate_cast_ops_allow: list[str] = field(default_factory=list)
    allow_layer_norm_mod_precision: bool = False


@dataclass(slots=True)
class OrtModuleGraphBuilderConfiguration:
    """Which initializers and inputs get gradients, and how their graphs are built."""

    initializer_names: list[str] = field(default_factory=list)
    initializer_names_to_train: list[str] = field(default_factory=list)
    input_names_require_grad: list[str] = field(default_factory=list)
    build_gradient_graph: bool = True
    use_memory_efficient_gradient: bool = False
    enable_caching: bool = False
    loglevel: LogLevel = LogLevel.WARNING
    graph_transformer_config: GraphTransformerConfiguration = field(
        default_factory=GraphTransformerConfiguration
    )


@dataclass(frozen=True)
class GraphInfo:
    """The names and positions by which a caller joins the forward and the backward model."""

    user_input_names: list[str]
    user_input_grad_names: list[str]
    initializer_names: list[str]
    initializer_names_to_train: list[str]
    initializer_grad_names_to_train: list[str]
    user_output_names: list[str]
    output_grad_indices_non_differentiable: list[int]
    required_grad: list[int]  # the outputs whose gradients the backward model takes
    saved_names: list[str]  # the forward model's other outputs, for the backward model
    cached_node_arg_names: list[str]  # those of them that it takes back, with `enable_caching`
