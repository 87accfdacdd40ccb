import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from torch_ort._jit.values import (
    FEW_ELEMENTS,
    FUNCTIONS,
    NAMES,
    NUMBERS,
    PLAIN,
    TENSORS,
    Refusal,
    base_of_type,
    stamp_of,
)

_MOST_OBJECTS = 4096


class Arguments:
    """A call's arguments, taken apart.

    `structure` is all that the function could branch on, apart from the tensors' types and layouts.
    """

    __slots__ = "_numbers", "_words", "code", "objects", "structure", "tensors"

    def __init__(self, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # the containers and other objects, which a result may be
        self.code: list[Any] = []  # modules and functions
        self._numbers: dict[int, int] = {}
        self._words: list[Any] = [len(positional), *named]
        self._add(positional)
        if named:
            self._add(named.values())
        self.structure = tuple(self._words)

    def changed_type(self, later: "Arguments") -> str | None:
        """The type of an object that is no longer as it was."""
        pairs = zip(self.tensors + self.objects, later.tensors + later.objects, strict=False)
        if self.structure == later.structure and all(a is b for a, b in pairs):
            return None
        own = (x for x in self.objects if type(x).__module__ != "builtins")
        return type(next(own, self.objects[0] if self.objects else None)).__name__

    def _add(self, values: Iterable[Any]) -> None:
        words = self._words
        for x in values:
            kind = type(x)
            if kind in PLAIN:
                words += kind, x
            elif kind in TENSORS and not x.is_cpu:
                number = self._numbers.setdefault(id(x), len(self.tensors))
                words.append(number)
                if number == len(self.tensors):
                    self.tensors.append(x)
                    if attributes := x.__dict__:
                        words.append(tuple(attributes))
                        self._add(attributes.values())
            elif kind is tuple:
                words += kind, len(x)
                self._add(x)
            else:
                self._add_other(x, kind)

    def _add_other(self, x: Any, kind: type) -> None:
        if kind in TENSORS and x.numel() <= FEW_ELEMENTS and not x.requires_grad:
            self._words += kind, stamp_of(x)
        elif isinstance(x, Tensor):
            raise Refusal(f"an argument is a {kind.__name__} on {x.device}, and no ort tensor")
        elif isinstance(x, NUMBERS):
            self._words += kind, repr(x)
        elif isinstance(x, nn.Module):
            self._words.append(weakref.ref(x))
            self.code.append(x)
        elif isinstance(x, NAMES):
            self._words += kind, x
            self.code += [x] if isinstance(x, FUNCTIONS) else []
        else:
            self._add_object(x, kind)

    def _add_object(self, x: Any, kind: type) -> None:
        base, number = base_of_type(kind), self._numbers.setdefault(id(x), len(self.objects))
        if base is None:
            raise Refusal(f"an argument is a {kind.__name__}, whose contents cannot be compared")
        self._words += kind, number
        if number < len(self.objects):
            return
        if number == _MOST_OBJECTS:
            raise Refusal(f"its arguments are more than {_MOST_OBJECTS} objects")
        self.objects.append(x)
        if issubclass(base, dict):
            self._words.append(len(x))
            self._add(dict.keys(x))
            self._add(base.values(x))
        elif base in (tuple, list, set, frozenset):
            self._words.append(len(x))
            self._add(x)
        if kind.__dictoffset__:
            attributes = vars(x)
            self._words.append(tuple(attributes))
            self._add(attributes.values())
