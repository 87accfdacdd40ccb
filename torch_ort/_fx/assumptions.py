"""Finds the conditions on sizes without which a trace would be wrong.

A trace takes one side of each branch on a size: in the user's code, and in ops such as a slice that
may reach past the end. PyTorch notes each as a guard.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

# Layouts and broadcasting ask these of nearly every size, and give the same values either way.
_ABOUT_0_AND_1 = {("!=", 0), ("!=", 1), (">", 0), (">", 1), (">=", 1), (">=", 2)}
_REMAINDERS = sympy.Mod, functions.Mod, functions.PythonMod
# The places in PyTorch whose branches choose only strides, or one of two equal formulas.
_HARMLESS_PLACES = re.compile(r" in (div_rtn|_reshape_view_helper)|_prims_common")


def _matters(guard: Any) -> bool:
    if isinstance(guard, sympy.And | sympy.Or):
        return (any if isinstance(guard, sympy.And) else all)(map(_matters, guard.args))
    if not guard.is_Relational:
        return guard is not sympy.true
    left, right = guard.canonical.args
    # A quotient is a size, even if it is that of a length that was padded by a remainder.
    is_remainder = left.has(*_REMAINDERS) and not isinstance(left, functions.FloorDiv)
    return is_remainder or (guard.canonical.rel_op, right) not in _ABOUT_0_AND_1


def assumptions_of(examples: Iterable[torch.Tensor]) -> list[Any]:
    """Those on the sizes of these inputs."""
    lengths: list[Any] = [size for x in examples for size in x.shape]
    sizes = [size.node for size in lengths if isinstance(size, torch.SymInt)]
    if not sizes:
        return []
    shapes, known = sizes[0].shape_env, {x for size in sizes for x in size.expr.free_symbols}
    noted = (each.expr for each in shapes.guards if not _HARMLESS_PLACES.search(str(each.sloc)))
    guards = dict.fromkeys(map(shapes.replace, noted))
    return [guard for guard in guards if guard.free_symbols <= known and _matters(guard)]


def in_words(term: Any, axis_names: Mapping[str, str]) -> str:
    names = {x: sympy.Symbol(axis_names.get(x.name, x.name)) for x in term.free_symbols}
    with sympy.evaluate(False):
        return str(term.xreplace(names))
