"""Records the branches that traced code takes on dynamic sizes.

PyTorch takes every dynamic size to be 2 or more, and answers `n == 0` and `n == 1` without leaving
a guard. Its own functions ask that all the time, to choose among equal formulas for broadcasting
and layouts. So a question is recorded unless one of those is running.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_ort._diagnostics.explain import user_line
from torch_ort._fx.symbols import expression
from torch_ort._private import (
    FakeTensorMode,
    HigherOrderOperator,
    is_choosing_strides,
    op_name,
    size_functions,
    static_value,
    tree_leaves,
)
from torch_ort._support.thread_patches import replaced
from torch_ort._tracing.assumptions import Shapes
from torch_ort._tracing.conversions import Namespace, converting_module

Case = tuple[str, int]  # the name of a size's symbol, and 0 or 1

aten = torch.ops.aten

# The functions whose questions decide the sizes of their results, with the position of their `dim`.
_CUTS: dict[Any, int] = {
    aten.slice.Tensor: 1,
    **dict.fromkeys((aten.split.Tensor, torch.split, Tensor.split), 2),
    **dict.fromkeys((aten.chunk.default, torch.chunk, Tensor.chunk), 2),
    **dict.fromkeys((aten.unsafe_split.Tensor, torch.unsafe_split, Tensor.unsafe_split), 2),
    **dict.fromkeys((aten.unsafe_chunk.default, torch.unsafe_chunk, Tensor.unsafe_chunk), 2),
}
# By their names in SymNode.
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_EXTREMES = {"sym_max": ">=", "sym_min": "<="}
_ORDERS = {size_functions.Max: sympy.Ge, size_functions.Min: sympy.Le}


class DependsOnSize(Exception):
    """The answer for a size of 0 or 1 cannot be given without knowing other sizes."""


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
    return package != "torch" or isinstance(func, HigherOrderOperator)


class _FakeMode(FakeTensorMode):
    """Sees the cuts that other ops are made of, too."""

    shape_env: "Decisions"
    cache_enabled: bool

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_cut = cuts_dynamic_axis(func, args, kwargs or {})
        # Making a result from the cache asks about its layout, which would count as the cut's.
        caches, self.cache_enabled = self.cache_enabled, self.cache_enabled and not is_cut
        try:
            with self.shape_env.recording(is_cut, in_cut=True):
                result: Any = super().__torch_dispatch__(func, types, args, kwargs or {})
        finally:
            self.cache_enabled = caches
        if is_cut and func is aten.slice.Tensor:
            self.shape_env.check_slice(result, *args, **(kwargs or {}))
        return result


class Decisions(Shapes):
    def __init__(self, supposed: Collection[Case] = ()) -> None:
        """Questions get the answers for the `supposed` sizes, and else for sizes of 2 or more."""
        super().__init__()
        self._supposed = frozenset(supposed)
        self._is_recording = self._is_in_cut = False
        self._answers: dict[tuple[Any, Any, frozenset[Case]], Any] = {}
        self._hints: dict[sympy.Symbol, int] = {}
        # Each that left no guard, with its usual answer and the small sizes that it is about.
        self._questions: set[tuple[Any, Any, tuple[int, ...]]] = set()
        self.asked: set[Case] = set()  # the cases that would change an answer
        self.wrong_at_zero: set[str] = set()  # the symbols at whose 0 a slice has another length
        self.fixed_at: dict[str, str] = {}  # the line that made each symbol a number
        self.fixed_fractions: dict[Any, str] = {}  # the line that made each `int(n * 0.7)` one
        self.converting: dict[int, Namespace] = {}  # by id, where int() or len() may have read one

    def fake_mode(self, kind: type[FakeTensorMode] = _FakeMode) -> Any:
        return super().fake_mode(kind)

    def size(self, example: int) -> Any:
        size = super().size(example)
        self._hints[size.node.expr] = size.node.hint
        return size

    @contextlib.contextmanager
    def recording(self, is_on: bool = True, in_cut: bool = False) -> Iterator[None]:
        """What a cut asks is not recorded for a size of 0, which `check_slice` sees to."""
        before = self._is_recording, self._is_in_cut
        self._is_recording, self._is_in_cut = is_on, in_cut
        try:
            yield
        finally:
            self._is_recording, self._is_in_cut = before

    @contextlib.contextmanager
    def watching_comparisons(self) -> Iterator[None]:
        """SymPy takes sizes for positive, and so decides `n > 0`, `max(n, 1)` and `abs(n - 1)`."""
        with contextlib.ExitStack() as stack:
            for name in (*_COMPARISONS, *_EXTREMES):
                stack.enter_context(replaced(SymNode, name, self._watched(name)))
            stack.enter_context(replaced(SymNode, "abs", self._watched_abs()))
            yield

    def _watched_abs(self) -> Callable[[Any], Any]:
        method = SymNode.abs

        def absolute(a: Any) -> Any:
            result = method(a)
            if not self._is_recording or result.expr not in (a.expr, -a.expr):
                return result
            term = sympy.Ge(result.expr, 0, evaluate=False)
            return result if self._answer(term, sympy.true) else result.neg()

        return absolute

    def _watched(self, name: str) -> Callable[[Any, Any], Any]:
        method = getattr(SymNode, name)

        def compare(a: Any, b: Any) -> Any:
            if not self._is_recording or self._is_in_cut or not isinstance(b, SymNode):
                return method(a, b)
            with self.recording(False):
                result = method(a, b)
            if name in _COMPARISONS and not result.expr.free_symbols:
                usual, term = (
                    result.expr,
                    sympy.Rel(a.expr, b.expr, _COMPARISONS[name], evaluate=False),
                )
                return result if self._answer(term, usual) == usual else a.wrap_bool(not usual)
            if name in _EXTREMES and result.expr in (a.expr, b.expr):
                kept, other = (a, b) if result.expr == a.expr else (b, a)
                term = sympy.Rel(kept.expr, other.expr, _EXTREMES[name], evaluate=False)
                return result if self._answer(term, sympy.true) else other
            return result

        return compare

    def evaluate_sym_node(self, sym_node: Any, *arguments: Any, **keywords: Any) -> Any:
        term = sym_node.expr
        is_question = sym_node.pytype is bool and term.free_symbols
        is_recorded = self._is_recording and is_question and not free_unbacked_symbols(term)
        usual = static_value(self, term) if is_recorded else None
        if usual is not None:
            return usual if self._is_assumed(term, usual) else self._answer(term, usual)
        if sym_node.pytype is not bool and term.free_symbols and (module := converting_module()):
            self.converting[id(module)] = module
        answer = super().evaluate_sym_node(sym_node, *arguments, **keywords)
        if is_recorded and not is_choosing_strides(self, inspect.currentframe()):
            self.assumed[term if answer else sympy.Not(term)] = None
        for symbol in term.free_symbols & self.replacements.keys():
            self.fixed_at.setdefault(symbol.name, user_line())
        is_float_of_a_size = sym_node.pytype is float and len(term.free_symbols) == 1
        if is_float_of_a_size or isinstance(term, size_functions.TruncToInt):
            self.fixed_fractions.setdefault(term, user_line())
        return answer

    def _is_assumed(self, term: Any, answer: Any) -> bool:
        """Whether the code has branched on this before. The model checks that at every size."""
        term = term.replace(lambda x: type(x) in _ORDERS, self._settled)
        return (term if answer else sympy.Not(term)) in self.assumed

    def _settled(self, extreme: Any) -> Any:
        """The argument that a `max` or a `min` takes, if earlier branches decide that."""
        for x in extreme.args:
            wins = sympy.And(*(_ORDERS[type(extreme)](x, other) for other in extreme.args))
            if static_value(self, wins) and self._answer(wins, sympy.true):
                return x
        return extreme

    def check_slice(
        self,
        result: Tensor,
        x: Tensor,
        dim: int = 0,
        start: Any = None,
        end: Any = None,
        step: Any = 1,
    ) -> None:
        """Notes where the result's length is wrong, as `n - 1` is for `x[1:]` at n = 0."""
        given = result.size(dim), x.size(dim), start, end, step
        terms = [None if each is None else expression(each) for each in given]
        symbols = {symbol for term in terms if term is not None for symbol in term.free_symbols}
        for symbol in symbols if symbols <= self._hints.keys() else ():
            sizes = {each: sympy.Integer(n * (each != symbol)) for each, n in self._hints.items()}
            with contextlib.suppress(ZeroDivisionError, ValueError):  # where the code fails too
                length, size, *bounds = (x if x is None else int(x.xreplace(sizes)) for x in terms)
                if length != len(range(size or 0)[slice(*bounds)]):
                    self.wrong_at_zero.add(symbol.name)

    def would_repeat(self, supposed: frozenset[Case]) -> bool:
        """Whether a trace that supposes these sizes would get all the answers that this one got."""
        return all(
            self._answer_at(term, usual, supposed, sizes)
            == self._answer_at(term, usual, self._supposed, sizes)
            for term, usual, sizes in self._questions
        )

    def _answer(self, term: Any, usual: Any) -> Any:
        """Notes each case that changes the answer, by itself or along with others."""
        if not term.free_symbols or free_unbacked_symbols(term):
            return usual
        sizes = (1,) if self._is_in_cut else (0, 1)
        self._questions.add((term, usual, sizes))
        options = ([None, *((x.name, n) for n in sizes)] for x in term.free_symbols)
        for chosen in itertools.product(*options):
            cases = frozenset(filter(None, chosen))
            answer = self._answer_at(term, usual, cases, sizes)
            self.asked.update(
                x for x in cases if self._answer_at(term, usual, cases - {x}, sizes) != answer
            )
        answer = self._answer_at(term, usual, self._supposed, sizes)
        if answer is None:
            raise DependsOnSize
        return answer

    def _answer_at(
        self, term: Any, usual: Any, cases: frozenset[Case], sizes: Collection[int]
    ) -> Any:
        """None if it depends on other sizes."""
        symbols = {x.name: x for x in term.free_symbols}
        cases = frozenset((name, n) for name, n in cases if name in symbols and n in sizes)
        key = term, usual, cases
        if cases and key not in self._answers:
            try:
                rest = term.xreplace({symbols[name]: sympy.Integer(n) for name, n in cases})
                self._answers[key] = static_value(self, rest) if rest.free_symbols else rest
            except (ZeroDivisionError, TypeError, ValueError, AssertionError):
                self._answers[key] = usual  # The code has divided by this size, and failed.
        return self._answers[key] if cases else usual
