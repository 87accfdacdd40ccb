"""The modules that hold a file's weights.

The dots in a weight's name make submodules, but the file's nodes run in their place. So a change to
a submodule is right only if it shows in the weights, and any other change is refused.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_WEIGHT_HOOKS = prune.BasePruningMethod, SpectralNorm, WeightNorm
_OTHER_HOOKS = (
    nn.Module.register_forward_hook,
    nn.Module.register_full_backward_hook,
    nn.Module.register_full_backward_pre_hook,
)


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} is not supported: a module from load_onnx runs the file's nodes, and its "
        "submodules only hold weights. Change, prune or parametrize those, or wrap the whole module"
    )


def _hooks_of(module: nn.Module, register: Callable[..., Any]) -> Mapping[int, Any]:
    """The module's own table of such hooks, to which a handle is the only public way."""
    with register(module, print) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


class Holder(nn.Module):
    """A loaded module, or one of its submodules."""

    def __init__(self) -> None:
        super().__init__()
        self._leaves: list[str] = []  # the names of the file's weights in this module itself
        self._is_linear = False  # whether the file uses them as nn.Linear does, and in no other way
        self._is_head = False  # and only for its outputs, so that their number may change
        self._pre_hooks = _hooks_of(self, nn.Module.register_forward_pre_hook)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._admit(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self._admit(name, module)
        super().add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # Pruning adds weight_orig, and weight_norm adds weight_g and weight_v.
        if param is not None and {name, name.rpartition("_")[0]}.isdisjoint(self._leaves):
            refuse(f"adding the parameter '{name}', which the file does not have,")
        super().register_parameter(name, param)

    def _compute_weights(self) -> None:
        """Pruning, and the older weight_norm and spectral_norm, set the weight before each call."""
        for hook in self._pre_hooks.values():
            if isinstance(hook, _WEIGHT_HOOKS):
                hook(self, ())

    def _layout(self) -> Any:
        inner = {name: x._layout() for name, x in self.named_children() if isinstance(x, Holder)}
        return set(self._leaves), inner

    def _admit(self, name: str, new: nn.Module) -> None:
        old = getattr(self, name, None)
        if not isinstance(old, Submodule):
            if name != "parametrizations" or not isinstance(new, nn.ModuleDict):
                refuse(f"adding the submodule '{name}', for which the file has no weights,")
        elif isinstance(new, Submodule) and new._layout() == old._layout():
            new._is_linear, new._is_head = old._is_linear, old._is_head
        elif type(new) is nn.Linear and old._is_linear:
            Linear._adopt(new, old, name)
        else:
            refuse(f"replacing '{name}' by a {type(new).__name__}")


class Submodule(Holder):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            refuse("replacing the forward() of a submodule")
        super().__setattr__(name, value)

    def forward(self, *_: Any, **__: Any) -> Any:
        refuse("calling a submodule")

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        if not isinstance(hook, _WEIGHT_HOOKS):
            refuse("a hook on a submodule")
        return super().register_forward_pre_hook(hook, **options)

    def register_forward_hook(self, *_: Any, **__: Any) -> NoReturn:
        refuse("a hook on a submodule")

    register_backward_hook = register_forward_hook
    register_full_backward_hook = register_forward_hook
    register_full_backward_pre_hook = register_forward_hook


class Linear(Submodule, nn.Linear):
    """An `nn.Linear` that was assigned in place of one of the file's linear layers."""

    forward = nn.Linear.forward

    @classmethod
    def _adopt(cls, new: Any, old: Any, name: str) -> None:
        """Changes the layer's class, as a parametrization does, so that it refuses hooks too."""
        pre_hooks = _hooks_of(new, nn.Module.register_forward_pre_hook)
        is_hooked = "forward" in vars(new) or any(_hooks_of(new, x) for x in _OTHER_HOOKS)
        if is_hooked or not all(isinstance(x, _WEIGHT_HOOKS) for x in pre_hooks.values()):
            refuse(f"replacing '{name}' by a layer with hooks")
        if (new.bias is not None) != ("bias" in old._leaves):
            refuse(f"replacing '{name}' by a layer that adds or drops the bias")
        is_resized = new.out_features != old.out_features
        if new.in_features != old.in_features or (is_resized and not old._is_head):
            refuse(f"replacing '{name}', of {old.in_features} to {old.out_features}, by {new}")
        new._leaves, new._pre_hooks = old._leaves, pre_hooks
        new._is_linear, new._is_head = True, old._is_head
        new.__class__ = cls
