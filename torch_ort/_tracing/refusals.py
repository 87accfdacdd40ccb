"""Says which op cannot be exported, why, and where the user's code calls it."""

import torch
from torch import fx

from torch_ort._fx.segment import example_of, schema_arguments
from torch_ort._private import OpOverload, schema_of


def _describe(argument: object) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_describe, argument))}]"
    value = example_of(argument) if isinstance(argument, fx.Node) else argument
    if isinstance(value, torch.Tensor):
        sizes = (str(size) if isinstance(size, int) else "dynamic" for size in value.shape)
        return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"
    return "dynamic" if isinstance(value, torch.SymInt | torch.SymFloat) else repr(value)


def refusal(node: fx.Node | None, reason: str) -> NotImplementedError:
    assert node is not None
    lines = [f"{node.target} has no lowering to ONNX: {reason}"]
    if isinstance(node.target, OpOverload):
        given = zip(schema_of(node.target).arguments, schema_arguments(node), strict=True)
        shown = (f"{formal.name}={_describe(x)}" for formal, x in given if x is not None)
        lines.append(f"  with {', '.join(shown)}")
    if place := node.meta.get("stack_trace"):
        lines.append(f"  at {place}")
    return NotImplementedError("\n".join(lines))
