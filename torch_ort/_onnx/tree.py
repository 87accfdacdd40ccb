"""Puts a file's weights into a tree of submodules, and finds their present values at each call."""

import itertools
import keyword
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_ort._onnx.heads import Layer
from torch_ort._onnx.holders import Holder, Submodule, refuse
from torch_ort._private import own_buffers, own_modules, own_parameters

_MOST_PARTS = 32


class _Place(NamedTuple):
    parent: int  # its position among the places
    name: str
    path: str
    leaves: dict[str, str]  # from a weight's name in this module to its name in the file


def _path_of(name: str, names: Collection[str], reserved: Collection[str]) -> list[str]:
    """The submodules of a weight, and its name in the last one, from the dots in its name.

    `torch.export` writes these into Python source as they are, so what is unsafe there is
    escaped as in a URL. So is a word that Python or a module has its own use for.
    """
    parts = name.split(".", _MOST_PARTS)
    prefixes = itertools.accumulate(parts[:-1], "{}.{}".format)
    if not all(parts) or any(prefix in names for prefix in prefixes):
        parts = [name]

    def escaped(part: str) -> str:
        is_taken = part in reserved or keyword.iskeyword(part)
        return "".join(
            "".join(f"%{byte:02X}" for byte in x.encode())
            if x in "%.\"'\\" or not x.isprintable() or (is_taken and i == 0)
            else x
            for i, x in enumerate(part)
        )

    return list(map(escaped, parts))


def plant(
    root: Holder,
    state: Mapping[str, Tensor],
    layers: Mapping[str, Layer],
    reserved: Collection[str] | None,
) -> "Tree":
    """Gives `root` the weights. Without `reserved` names, they are its own, and are not escaped."""
    places, holders, positions = [_Place(0, "", "", {})], [root], dict[tuple[int, str], int]()
    for name, tensor in state.items():
        *parts, leaf = [name] if reserved is None else _path_of(name, state, reserved)
        position = 0
        for part in parts:
            parent, position = position, positions.setdefault((position, part), len(places))
            if position == len(places):
                places.append(_Place(parent, part, f"{places[parent].path}{part}.", {}))
                holders.append(Submodule())
                nn.Module.add_module(holders[parent], part, holders[-1])
        places[position].leaves[leaf] = name
        holders[position]._leaves.append(leaf)
        # register_parameter() would refuse the dots in a flat name.
        table = own_parameters if isinstance(tensor, nn.Parameter) else own_buffers
        table(holders[position])[leaf] = tensor

    heads = []
    for place, holder in zip(places, holders, strict=True):
        layer = layers.get(place.leaves.get("weight", ""))
        if layer and place.leaves == dict(zip(("weight", "bias"), layer.weights, strict=False)):
            weight, *bias = (state[name] for name in layer.weights)
            is_layer = weight.dim() == 2 and all(x.shape == weight.shape[:1] for x in bias)
            if is_layer and holder is not root and not any(holder.children()):
                holder._is_linear, holder._is_head = True, bool(layer.outputs)
                vars(holder).update(out_features=weight.size(0), in_features=weight.size(1))
                heads += [layer] if layer.outputs else []
    return Tree(places, heads)


class Tree:
    """Where each weight is. It refers to no module, since a user may replace any of them."""

    def __init__(self, places: list[_Place], heads: list[Layer]) -> None:
        self.heads = heads
        self.names = [name for x in places for name in x.leaves.values()]
        self._paths = [x.path for x in places]
        self._steps = [(x.parent, x.name) for x in places[1:]]
        self._leaves = [(i, list(x.leaves.items())) for i, x in enumerate(places) if x.leaves]

    def holders(self, root: Holder) -> list[Holder]:
        holders = [root]
        for parent, name in self._steps:
            holder = own_modules(holders[parent]).get(name)
            if not isinstance(holder, Submodule):
                refuse(f"removing or replacing '{self._paths[len(holders)][:-1]}'")
            holders.append(holder)
        return holders

    def places(self, root: Holder) -> list[tuple[Holder, str, str]]:
        """Each weight's module, its name in that, and its name in the file."""
        holders = self.holders(root)
        return [(holders[i], *names) for i, leaves in self._leaves for names in leaves]

    def weights(self, holders: list[Holder]) -> dict[str, Tensor]:
        """By their names in the file, in the order of `names`. The root's hooks must have run."""
        found: dict[str, Any] = {}
        for position, leaves in self._leaves:
            holder = holders[position]
            if holder._pre_hooks and position:
                holder._compute_weights()
            parameters = own_parameters(holder)
            for leaf, name in leaves:
                weight = parameters.get(leaf)
                found[name] = self._other(holder, position, leaf) if weight is None else weight
        return found

    def _other(self, holder: Holder, position: int, leaf: str) -> Tensor:
        """A buffer, or a weight that a hook or a parametrization computes."""
        weight = own_buffers(holder).get(leaf)
        weight = getattr(holder, leaf, None) if weight is None else weight
        if not isinstance(weight, Tensor):
            refuse(f"removing the weight '{self._paths[position]}{leaf}'")
        return weight
