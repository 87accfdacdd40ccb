"""The names and dynamic axes of a model's inputs and outputs."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torch_ort._export.nesting import Leaf, leaves, rebuilt

DynamicAxes = Mapping[Any, Mapping[int, str] | Sequence[int]]
OutputNames = Sequence[str] | Literal["auto"] | None


def as_real(x: Tensor) -> Tensor:
    """ONNX has no complex arithmetic, so a model takes and returns pairs along a last axis."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def results_of(returned: Any) -> list[Leaf]:
    return sorted(leaves(returned), key=lambda leaf: leaf.is_hidden)


def _parameter_names(model: Callable[..., Any], count: int) -> list[str]:
    function = model.forward if isinstance(model, torch.nn.Module) else model
    try:
        is_opaque = inspect.isbuiltin(function)
        parameters = [] if is_opaque else list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"input_{i}" for i in range(count)]


def _renamed(defaults: list[str], given: Sequence[str] | None, what: str) -> list[str]:
    names = given or []
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{what}_names must be a list of names, not {given!r}")
    if len(names) > len(defaults):
        raise ValueError(f"{what}_names has {len(names)} names, but the {what}s are {defaults}")
    return [*names, *defaults[len(names) :]]


def _named_axes(key: str, axes: Mapping[int, str] | Sequence[int], rank: int) -> dict[int, str]:
    if not isinstance(axes, Mapping | list | tuple):
        raise TypeError(f"dynamic_axes must give {{axis: name}} for '{key}', not {axes!r}")
    named = axes if isinstance(axes, Mapping) else {axis: f"{key}_axis_{axis}" for axis in axes}
    for axis, name in named.items():
        if axis not in range(-rank, rank):
            raise ValueError(f"dynamic_axes names axis {axis!r} of '{key}', which has {rank} axes")
        if not isinstance(name, str) or not name:
            raise TypeError(f"axis {axis} of '{key}' needs a string as its name, not {name!r}")
    return {axis % rank: name for axis, name in named.items()}


class Call:
    """An example call, with its tensors laid out as the inputs of a model."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: Any,
        kwargs: Mapping[str, Any],
        input_names: Sequence[str] | None,
    ) -> None:
        if isinstance(args, Mapping):
            raise TypeError(
                "args is a dict: pass it as kwargs=..., or as (dict,) if it is the one argument"
            )
        self.model = model
        owner = getattr(model, "__self__", model)
        # The one whose weights have names, or an empty one.
        self.module = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
        self._args = [args] if isinstance(args, Tensor) else list(args)
        self._kwargs = dict(kwargs)
        self._roots = [*_parameter_names(model, len(self._args)), *self._kwargs]
        arguments = zip(self._roots, [*self._args, *self._kwargs.values()], strict=True)
        self._leaves = [leaf for root, x in arguments for leaf in leaves(x, (root,))]
        self.examples = [as_real(leaf.tensor.detach()) for leaf in self._leaves]
        self.names = _renamed([".".join(x.path) for x in self._leaves], input_names, "input")

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        tensors = (
            torch.view_as_complex(x) if leaf.tensor.is_complex() else x
            for leaf, x in zip(self._leaves, inputs, strict=True)
        )
        args, kwargs = rebuilt([self._args, self._kwargs], tensors)
        return self.model(*args, **kwargs)

    def _inputs_at(self, key: Any) -> list[int]:
        """A key is an input's name, or else the position or name of what holds some inputs."""
        if key in self.names:
            return [self.names.index(key)]
        prefix = self._roots[key] if key in range(len(self._args)) else key
        paths = (".".join(leaf.path) for leaf in self._leaves)
        return [i for i, path in enumerate(paths) if f"{path}.".startswith(f"{prefix}.")]

    def axes(self, dynamic_axes: DynamicAxes) -> tuple[list[dict[int, str]], DynamicAxes]:
        """Those of each input, and the entries that can only be meant for outputs."""
        axes: list[dict[int, str]] = [{} for _ in self.names]
        matches = {key: self._inputs_at(key) for key in dynamic_axes}
        for key, indices in sorted(matches.items(), key=lambda entry: -len(entry[1])):
            if not indices and not isinstance(key, str):
                raise ValueError(f"dynamic_axes has the key {key!r}, which is no tensor's position")
            for i in indices:
                rank = self._leaves[i].tensor.dim()
                if rank > 0 or len(indices) == 1:
                    name = self.names[i] if len(indices) == 1 else str(key)
                    axes[i] |= _named_axes(name, dynamic_axes[key], rank)
        return axes, {key: dynamic_axes[key] for key, indices in matches.items() if not indices}


def _place(leaf: Leaf) -> str:
    """Transformers has had three names for a cache, which is also an input under that name."""
    caches = ("past_key_values", *(("cache", "cache_params") if leaf.is_hidden else ()))
    return ".".join("present" if key in caches else key for key in leaf.path)


def name_outputs(results: Sequence[Leaf], given: OutputNames, inputs: Collection[str]) -> list[str]:
    if given == "auto":
        paths = map(_place, results)
        names = [path if path[:1].isalpha() else f"output_{path}".rstrip("_") for path in paths]
    else:
        names = [f"output_{i}" for i in range(len(results))]
        if len(results) == 1 or sum(not leaf.is_hidden for leaf in results) == 1:
            names[0] = "output"
    names = [f"{name}_" if name in inputs else name for name in names]
    return _renamed(names, None if given == "auto" else given, "output")


def label_outputs(graph: Any, labels: DynamicAxes) -> None:
    outputs = {each.name: each.type.tensor_type.shape.dim for each in graph.output}
    for key, axes in labels.items():
        if key not in outputs:
            names = [each.name for each in (*graph.input, *graph.output)]
            raise ValueError(f"dynamic_axes has the key {key!r}, which is none of {names}")
        for axis, name in _named_axes(key, axes, len(outputs[key])).items():
            if not outputs[key][axis].HasField("dim_value"):
                outputs[key][axis].dim_param = name
