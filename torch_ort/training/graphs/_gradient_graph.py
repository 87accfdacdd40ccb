from collections.abc import Callable

import torch

from torch_ort._support.files import FilePath
from torch_ort._tracing.tracer import Tracer, attributes_restored, gradients
from torch_ort._writing.writer import to_model


def export_gradient_graph(
    model: torch.nn.Module,
    loss_fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    example_input: torch.Tensor,
    example_labels: torch.Tensor,
    gradient_graph_path: FilePath,
    opset_version: int | None = None,
) -> None:
    """Writes an ONNX model that returns `output`, `loss` and each parameter's `<name>_grad`.

    It takes `input`, `labels` and every parameter by name. Buffers are stored in it.
    """
    for name, example in (("example_input", example_input), ("example_labels", example_labels)):
        if not isinstance(example, torch.Tensor) or example.dim() == 0:
            raise ValueError(f"{name} must be a tensor whose first axis is the batch")
    if len(example_input) != len(example_labels):
        raise ValueError(
            f"example_input is a batch of {len(example_input)}, "
            f"but example_labels is one of {len(example_labels)}"
        )
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    state = parameters | buffers
    trained = [name for name, x in parameters.items() if x.requires_grad]

    def step(x: torch.Tensor, labels: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
        weights = dict(zip(state, values, strict=True))
        pairs = zip(state.values(), values, strict=True)
        with attributes_restored(model), tracer.steering.substituting(pairs):
            return passes(x, labels, [weights[name].requires_grad_() for name in trained])

    def passes(
        x: torch.Tensor, labels: torch.Tensor, leaves: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        output = model(x)
        if not isinstance(output, torch.Tensor):
            raise TypeError(f"the model must return one tensor, not a {type(output).__name__}")
        loss = loss_fn(output, labels)
        if loss.numel() != 1:
            raise ValueError(f"loss_fn must return one number, not a tensor of {loss.dim()} axes")
        return [output, loss, *gradients([loss] if loss.requires_grad else [], leaves)]

    tracer = Tracer()
    batches = [tracer.like(x, {0: "batch_size"}) for x in (example_input, example_labels)]
    with torch.enable_grad():
        inputs, outputs = tracer.trace(step, [*batches, *map(tracer.like, state.values())])
    tracer.require_dynamic_sizes()
    names = dict(zip(inputs, ["input", "labels", *state], strict=True))
    stored = dict(zip(inputs[len(inputs) - len(buffers) :], buffers.values(), strict=True))
    written = to_model(
        {node: name for node, name in names.items() if node not in stored or node.users},
        zip(["output", "loss", *(f"{name}_grad" for name in trained)], outputs, strict=True),
        stored,
        tracer.axis_names,
        opset_version,
    )
    written.save(gradient_graph_path)
