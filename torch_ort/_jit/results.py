from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_ort._jit.values import NAMES, NUMBERS, PLAIN, TENSORS, Refusal, base_of_type, is_same

# A value is found by its list and its position there.
_Reference = tuple[int, int]
_TENSOR, _ARGUMENT, _CONSTANT, _MADE = range(4)


class _Step(NamedTuple):
    """Makes one object, without calling code of its class."""

    kind: Any
    base: Any
    items: list[_Reference]  # of a mapping: its keys, and then its values
    names: list[str]
    attributes: list[_Reference]

    def make(self, lists: Sequence[Sequence[Any]]) -> Any:
        kind, base = self.kind, self.base
        items = [lists[which][position] for which, position in self.items]
        if issubclass(base, dict):
            made, count = base.__new__(kind), len(items) // 2
            for i in range(count):
                base.__setitem__(made, items[i], items[count + i])
        elif base is list:
            list.extend(made := list.__new__(kind), items)
        elif base in (tuple, set, frozenset):
            is_native = kind is base or hasattr(kind, "n_fields")  # as `torch.return_types` are
            made = kind(items) if is_native else tuple.__new__(kind, items)
        else:
            made = base.__new__(kind)
        if self.names:
            values = [lists[which][position] for which, position in self.attributes]
            vars(made).update(zip(self.names, values, strict=True))
        return made


class Template:
    """A function's result without its tensors."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._constants: list[Any] = []
        self._root = _CONSTANT, 0

    def fill(self, tensors: Sequence[Tensor], arguments: Sequence[Any]) -> Any:
        made: list[Any] = []
        lists = tensors, arguments, self._constants, made
        for step in self._steps:
            made.append(step.make(lists))
        return lists[self._root[0]][self._root[1]]

    def is_like(self, other: "Template") -> bool:
        return (self._root, self._steps) == (other._root, other._steps) and is_same(
            tuple(self._constants), tuple(other._constants)
        )

    def take_apart(
        self, result: Any, arguments: Sequence[Any], old: Container[int]
    ) -> list[Tensor]:
        """Makes this the template of `result`, and returns its tensors.

        The objects among the `arguments`, and those whose ids are `old`, are returned as they are.
        """
        tensors: list[Tensor] = []
        found = {id(x): (_ARGUMENT, position) for position, x in enumerate(arguments)}
        try:
            (self._root,) = self._refer([result], found, tensors, old)
        except RecursionError:
            raise Refusal("a result contains itself") from None
        return tensors

    def _refer(
        self,
        values: Iterable[Any],
        found: dict[int, _Reference],
        tensors: list[Tensor],
        old: Container[int],
    ) -> list[_Reference]:
        references = []
        for x in values:
            kind: Any = type(x)
            if id(x) in found:
                reference = found[id(x)]
            elif kind in TENSORS:
                reference = found[id(x)] = _TENSOR, len(tensors)
                tensors.append(x)
            elif kind in PLAIN or isinstance(x, (*NUMBERS, *NAMES, nn.Module)) or id(x) in old:
                reference = _CONSTANT, len(self._constants)
                self._constants.append(x)
            elif (base := base_of_type(kind)) is None or isinstance(x, Tensor):
                raise Refusal(f"a result is a {kind.__name__}, which a replay cannot make")
            else:
                is_sequence = base in (tuple, list, set, frozenset)
                items = (
                    [*x, *base.values(x)] if issubclass(base, dict) else x if is_sequence else ()
                )
                attributes = getattr(x, "__dict__", {})
                parts = [self._refer(y, found, tensors, old) for y in (items, attributes.values())]
                reference = found[id(x)] = _MADE, len(self._steps)
                self._steps.append(_Step(kind, base, parts[0], list(attributes), parts[1]))
            references.append(reference)
        return references
