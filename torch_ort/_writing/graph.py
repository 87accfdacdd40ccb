"""An ONNX graph under construction, whose constants are PyTorch's tensors and are not copied."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from onnx import TensorProto
from torch import Tensor, fx

CODES: dict[torch.dtype, int] = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.float8_e5m2: TensorProto.FLOAT8E5M2,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
DTYPES = {code: dtype for dtype, code in CODES.items()}
# Two of these nodes differ, even on the same operands.
UNREPEATABLE = {"Dropout", "RandomNormalLike", "RandomUniformLike", "LoopVariable", "Loop"}

Shape = tuple[sympy.Expr, ...]


def expression(size: Any) -> Any:
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.expr if is_symbolic else sympy.sympify(size, strict=True)


def bytes_of(tensor: Tensor) -> memoryview:
    dense = tensor.cpu().resolve_neg().contiguous().view(-1)
    return dense.as_strided(dense.shape, [1]).view(torch.uint8).numpy().data


class Stored(NamedTuple):
    name: str  # the one to prefer
    tensor: Tensor
    is_learned: bool  # it requires a gradient
    is_frozen: bool  # it is a parameter that requires none


@dataclass(frozen=True)
class Type:
    dtype: torch.dtype
    shape: Shape

    @staticmethod
    def of(tensor: Tensor) -> "Type":
        return Type(tensor.dtype, tuple(map(expression, tensor.shape)))

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Node:
    """An ONNX node, but for If and Loop, which are flat until `protos.py` nests them."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    origin: fx.Node | None = None
    name: str = ""


def needed(nodes: Sequence[Node], values: Iterable[str]) -> list[Node]:
    """Those of the nodes that it takes to compute the values."""
    wanted, found = set(values), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            found.append(node)
            wanted.update(node.inputs)
    return found[::-1]


class Graph:
    def __init__(self, opset: int, reserved: Collection[str]) -> None:
        self.opset = opset
        self.nodes: list[Node] = []
        self.constants: dict[str, Tensor] = {}
        self.learned: set[str] = set()  # the constants that are trained, or come from one
        self.frozen: set[str] = set()  # those that are frozen parameters, or come from one
        self.producers: dict[str, Node] = {}
        self.types: dict[str, Type] = {}  # of the values that stand for traced tensors
        self.origin: fx.Node | None = None  # of the nodes that are added next
        self._taken = set(reserved)
        self._numbers = itertools.count()
        self._known: dict[Any, Any] = {}

    def fresh_name(self, stem: str, numbered: bool = True) -> str:
        name = stem
        while name in self._taken or (numbered and name == stem):
            name = f"{stem}:{next(self._numbers)}"
        self._taken.add(name)
        return name

    def store(self, tensor: Tensor, name: str, is_learned: bool = False) -> str:
        self.constants[name], self.types[name] = tensor, Type.of(tensor)
        if is_learned:
            self.learned.add(name)
        return name

    def constant(self, data: Any, dtype: torch.dtype | None = torch.int64) -> str:
        """A small one, which is stored once however often it is asked for."""
        tensor = torch.as_tensor(data, dtype=dtype, device="cpu")
        key = tensor.dtype, tensor.shape, bytes(bytes_of(tensor))
        if key not in self._known:
            self._known[key] = self.store(tensor, self.fresh_name("constant"))
        return str(self._known[key])

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(op, inputs, 1, attributes)[0]

    def add_many(
        self, op: str, inputs: Sequence[str], count: int, attributes: dict[str, Any]
    ) -> list[str]:
        """The results of a node, which is a new one only if no other computes the same."""
        key = op, tuple(inputs), count, repr(sorted(attributes.items()))
        if op in UNREPEATABLE or key not in self._known:
            outputs = [self.fresh_name(op.lower()) for _ in range(count)]
            node = Node(op, list(inputs), outputs, attributes, self.origin)
            self.nodes.append(node)
            self.producers.update(dict.fromkeys(outputs, node))
            self._known[key] = outputs
        return list(self._known[key])

    def cast(self, x: str, dtype: torch.dtype) -> str:
        is_already = x in self.types and self.types[x].dtype == dtype
        return x if is_already else self.add("Cast", x, to=CODES[dtype])

    def transpose(self, x: str, order: Sequence[int]) -> str:
        if earlier := self.made_by("Transpose", x):
            x, order = earlier.inputs[0], [earlier.attributes["perm"][axis] for axis in order]
        return x if list(order) == sorted(order) else self.add("Transpose", x, perm=list(order))

    def made_by(self, op: str, value: str) -> Node | None:
        node = self.producers.get(value)
        return node if node is not None and node.op == op else None

    def prune(self, roots: Sequence[str]) -> Counter[str]:
        """Drops the nodes that the roots do not need, and counts the uses of each value."""
        self.nodes = needed(self.nodes, roots)
        return Counter([*roots, *(x for node in self.nodes for x in node.inputs)])
