"""Records the branches that traced code takes on dynamic sizes.

PyTorch takes every dynamic size to be 2 or more, and answers `n == 1` without leaving a guard. Its
own functions ask that all the time, to choose among equal formulas for broadcasting and layouts. So
a question is recorded unless one of those is running.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_ort._explain import user_line
from torch_ort._fx.assumptions import Shapes
from torch_ort._private import (
    FakeTensorMode,
    HigherOrderOperator,
    op_name,
    static_value,
    tree_leaves,
)

aten = torch.ops.aten

# The functions whose questions decide the sizes of their results, with the position of their `dim`.
_CUTS: dict[Any, int] = {
    aten.slice.Tensor: 1,
    **dict.fromkeys((aten.split.Tensor, torch.split, Tensor.split), 2),
    **dict.fromkeys((aten.chunk.default, torch.chunk, Tensor.chunk), 2),
    **dict.fromkeys((aten.unsafe_split.Tensor, torch.unsafe_split, Tensor.unsafe_split), 2),
    **dict.fromkeys((aten.unsafe_chunk.default, torch.unsafe_chunk, Tensor.unsafe_chunk), 2),
}


class DependsOnSize(Exception):
    """The answer for a size of 1 cannot be given without knowing other sizes."""


def cuts_dynamic_axis(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if func not in _CUTS:
        return False
    dim = args[_CUTS[func]] if len(args) > _CUTS[func] else kwargs.get("dim", 0)
    given = tree_leaves((args, kwargs))
    sizes = [x.size(dim) if isinstance(x, Tensor) and x.dim() else x for x in given]
    return any(isinstance(size, torch.SymInt) for size in sizes)


def may_run_user_code(func: Any) -> bool:
    """Whether a call that a function mode intercepts may reach code outside PyTorch."""
    if name := op_name(getattr(func, "overloadpacket", func)):
        return not name.startswith("aten::")
    package = (getattr(func, "__module__", None) or "torch").partition(".")[0]
    differentiates = func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
    return package != "torch" or differentiates or isinstance(func, HigherOrderOperator)


class _FakeMode(FakeTensorMode):
    """Sees the cuts that other ops are made of, too."""

    shape_env: "Decisions"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.shape_env.recording(cuts_dynamic_axis(func, args, kwargs or {})):
            return super().__torch_dispatch__(func, types, args, kwargs or {})


class Decisions(Shapes):
    def __init__(self, as_one: Collection[str] = ()) -> None:
        """Questions about the symbols in `as_one` get the answers for a size of 1."""
        super().__init__()
        self._as_one = as_one
        self._is_recording = False
        self.asked_if_one: set[str] = set()
        self.assumed: dict[Any, None] = {}
        self.fixed_at: dict[str, str] = {}  # the line that made each symbol a number

    def fake_mode(self, kind: type[FakeTensorMode] = _FakeMode) -> Any:
        return super().fake_mode(kind)

    @contextlib.contextmanager
    def recording(self, is_on: bool = True) -> Iterator[None]:
        before, self._is_recording = self._is_recording, is_on
        try:
            yield
        finally:
            self._is_recording = before

    def evaluate_sym_node(self, sym_node: Any, *arguments: Any, **keywords: Any) -> Any:
        term = sym_node.expr
        is_question = sym_node.pytype is bool and term.free_symbols
        is_recorded = self._is_recording and is_question and not free_unbacked_symbols(term)
        usual = static_value(self, term) if is_recorded else None
        if usual is not None:
            return self._answer_for_ones(term, usual)
        answer = super().evaluate_sym_node(sym_node, *arguments, **keywords)
        if is_recorded:
            self.assumed[term if answer else sympy.Not(term)] = None
        for symbol in term.free_symbols & self.replacements.keys():
            self.fixed_at.setdefault(symbol.name, user_line())
        return answer

    def _answer_for_ones(self, term: Any, usual: Any) -> Any:
        symbols = term.free_symbols
        for count in range(1, len(symbols) + 1):
            for ones in itertools.combinations(symbols, count):
                if self._for_ones(term, ones) != usual:
                    self.asked_if_one.update(symbol.name for symbol in ones)
        answer = self._for_ones(term, [x for x in symbols if x.name in self._as_one])
        if answer is None:
            raise DependsOnSize
        return answer

    def _for_ones(self, term: Any, ones: Collection[sympy.Symbol]) -> Any:
        rest = term.xreplace(dict.fromkeys(ones, sympy.S.One))
        return static_value(self, rest) if rest.free_symbols else rest
