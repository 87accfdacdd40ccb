"""Cast propagation: the ops that follow a cast up from half precision run before it."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from torch_ort._onnx import known, sizes
from torch_ort._onnx.dtypes import dtype_of
from torch_ort._onnx.graph import Node
from torch_ort._onnx.interpreter import Frame, Interpreter
from torch_ort._onnx.known import Value
from torch_ort._onnx.model import Model

HALVES = torch.float16, torch.bfloat16
OPS_BY_LEVEL: tuple[set[str], ...] = (
    set(),
    sizes.MOVES | {"Flatten", "GatherElements", "Gelu", "Tile", "Transpose"},
    {"Dropout", "LayerNormalization"},
)


class CastPropagator(Interpreter):
    """Each result is cast up again, and a cast that nothing then uses is never lowered."""

    def __init__(self, model: Model, ops: Collection[str], rounds_norm_weights: bool) -> None:
        super().__init__(model)
        self._ops, self._rounds_norm_weights = ops, rounds_norm_weights
        self._halves = WeakTensorKeyDictionary()  # from a float32 tensor to the same in half

    def run_node(self, node: Node, inputs: Sequence[Value], frame: Frame) -> Sequence[Value]:
        if node.op == "Cast" and isinstance(inputs[0], Tensor):
            half = self._halves.get(inputs[0], inputs[0])
            dtype = dtype_of(node.attributes["to"])
            if half.dtype in HALVES and dtype in (half.dtype, torch.float32):
                return [half if dtype == half.dtype else self._widened(half)]
        narrow = self._narrowed(node, inputs, frame.device) if node.op in self._ops else None
        if narrow is None:
            return super().run_node(node, inputs, frame)
        return [self._widened(x) for x in super().run_node(node, narrow, frame)]

    def _widened(self, value: Value) -> Value:
        if not isinstance(value, Tensor) or value.dtype not in HALVES:
            return value
        wide = value.float()
        self._halves[wide] = value
        return wide

    def _narrowed(
        self, node: Node, inputs: Sequence[Value], device: torch.device
    ) -> list[Value] | None:
        """The inputs in one half type, if that loses nothing."""
        is_norm = node.op == "LayerNormalization"
        narrow, dtypes = list(inputs), set()
        for position, x in enumerate(inputs[:1] if is_norm else inputs):
            if x is None or node.inputs[position] in node.settings():
                continue
            if isinstance(x, list):
                return None
            tensor = known.to_tensor(x, device)
            if tensor.is_floating_point():
                narrow[position] = half = self._halves.get(tensor)
                dtypes.add(None if half is None else half.dtype)
        if len(dtypes) != 1 or None in dtypes:
            return None
        if is_norm and self._rounds_norm_weights:
            [dtype] = dtypes
            narrow[1:] = [
                x if x is None else known.to_tensor(x, device).to(dtype) for x in inputs[1:]
            ]
        return narrow
