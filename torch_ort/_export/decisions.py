"""Watches what traced code asks about dynamic sizes.

PyTorch takes every dynamic size to be 2 or more, and answers `n == 1` without leaving a guard.
"""

import itertools
import sys
from collections.abc import Collection
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from torch_ort._explain import is_library, user_line

_MESSENGERS = {"sym_node.py", "symbolic_shapes.py", "recording.py"}
_CONVERSIONS = {"__bool__", "__int__", "__index__", "__float__"}
# In PyTorch and in this package, these decide the shape of a result. Other functions there choose
# among equal formulas, as they do for broadcasting and layouts.
_SHAPING = {"slice_forward", "_compute_slice_index", "chunk", "split"}
_SHAPING |= {"squeeze_dynamic", "attend_dynamic"}


class DependsOnSize(Exception):
    """The answer for a size of 1 cannot be given without knowing other sizes."""


def _picks_a_kernel(frame: FrameType) -> bool:
    """Transformers asks in each layer whether there is one query. Unless that decides on a causal
    mask, both answers give the same values, and a second trace would only double the time."""
    if frame.f_globals.get("__name__") != "transformers.integrations.sdpa_attention":
        return False
    variables = frame.f_locals
    return variables.get("attention_mask") is not None or variables.get("is_causal") is False


def _asker() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back is not None:
        code = frame.f_code
        is_conversion = code.co_name in _CONVERSIONS and code.co_filename == torch.__file__
        if not is_conversion and Path(code.co_filename).name not in _MESSENGERS:
            break
        frame = frame.f_back
    return frame


def _is_deliberate(frame: FrameType) -> bool:
    return frame.f_code.co_name in _SHAPING or not (is_library(frame) or _picks_a_kernel(frame))


class Decisions(ShapeEnv):
    def __init__(self, as_one: Collection[str] = ()) -> None:
        """Questions about the symbols in `as_one` get the answers for a size of 1."""
        super().__init__(duck_shape=False)
        self._as_one = as_one
        self.asked_if_one: set[str] = set()
        self.assumed: dict[Any, None] = {}
        self.fixed_at: dict[str, str] = {}  # the line that made each symbol a number

    def evaluate_sym_node(
        self, sym_node: Any, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        term, asker = sym_node.expr, _asker()
        is_question = sym_node.pytype is bool and term.free_symbols
        is_watched = is_question and not free_unbacked_symbols(term) and _is_deliberate(asker)
        usual = self._maybe_evaluate_static(term) if is_watched else None
        if usual is not None:
            return self._answer_for_ones(term, usual)
        count, ranges = len(self.guards), dict(self.var_to_range)
        answer = super().evaluate_sym_node(sym_node, size_oblivious, fallback_value)
        # A new guard names this method as its place. One that narrowed a range keeps it, and so is
        # checked: it may answer later questions.
        if len(self.guards) > count and ranges == self.var_to_range:
            place: Any = f"{asker.f_code.co_filename} in {asker.f_code.co_name}"
            self.guards[count:] = [each._replace(sloc=place) for each in self.guards[count:]]
        if is_watched:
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
        return self._maybe_evaluate_static(rest) if rest.free_symbols else rest
