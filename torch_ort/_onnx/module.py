import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_ort._onnx import known
from torch_ort._onnx.interpreter import Interpreter
from torch_ort._onnx.model import Model, Source

# The ends of the names of the ops whose weight or bias may be a single number.
_WEIGHING_OPS = "Add", "Conv", "ConvTranspose", "Gemm", "MatMul", "Normalization", "PRelu"
_LEAST_MASK_VALUE = 1e4


def _is_weight(tensor: Tensor, is_weighed: bool) -> bool:
    """ONNX does not say which initializers were learned."""
    if not tensor.is_floating_point() or tensor.dim() == 0:
        return False
    return (is_weighed or tensor.numel() > 1) and bool((tensor.abs() < _LEAST_MASK_VALUE).all())


class OnnxModule(torch.nn.Module):
    """An ONNX model as a module, whose `run` takes the weights and returns the outputs by name.

    Floating initializers are parameters, under their own names, except for batch norm's statistics,
    which are buffers, and for settings, masks and lone factors, which are constants.
    """

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._interpreter = interpreter = Interpreter(model := Model(source))
        self.input_names = list(model.inputs)
        norms = [node for node in interpreter.nodes if node.op == "BatchNormalization"]
        statistics = {name for node in norms for name in node.inputs[3:]}
        settings = {name for node in interpreter.nodes for name in node.inputs_to_know()}
        weighed = {
            name for x in interpreter.nodes if x.op.endswith(_WEIGHING_OPS) for name in x.inputs
        }
        self._updates = {
            old: new
            for node in norms
            for old, new in zip(node.inputs[3:], node.outputs[1:], strict=False)
            if new and old in model.initializers
        }
        self._constants = dict(interpreter.constants)
        self._uploaded: dict[torch.device, dict[str, known.Value]] = {}
        for name, proto in model.initializers.items():
            tensor = model.read(proto)
            # register_parameter() would refuse the dots in most names.
            if name in statistics:
                self._buffers[name] = tensor
            elif name not in settings and _is_weight(tensor, name in weighed):
                self._parameters[name] = torch.nn.Parameter(tensor)
            else:
                self._constants[name] = known.from_tensor(tensor)

    def run(self, weights: dict[str, Tensor], *inputs: Tensor) -> dict[str, Tensor]:
        device = inputs[0].device
        given = self._constants_on(device) | weights
        given |= zip(self.input_names, inputs, strict=True)
        values = self._interpreter.run(given, device, self.training)
        if self.training:
            for old, new in self._updates.items():
                weights[old].data.copy_(known.to_tensor(values[new], device))
        outputs = self._interpreter.model.outputs
        return {name: known.to_tensor(values[name], device) for name in outputs}

    def _constants_on(self, device: torch.device) -> dict[str, known.Value]:
        if device.type == "cpu":
            return self._constants
        if device not in self._uploaded:
            with torch.inference_mode(False):
                self._uploaded[device] = tree_map_only(
                    Tensor, lambda x: x.to(device), self._constants
                )
        return self._uploaded[device]
