"""Makes an exported model fail on sizes for which its trace would be wrong.

A trace takes one side of each branch on a size: in the user's code, and in ops such as a slice that
may reach past the end. PyTorch notes each as a guard.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
from torch.utils._sympy import functions

from torch_ort._fx.segment import example_of
from torch_ort._fx.symbols import Encoded, NotLowerable, Symbols

# Layouts and broadcasting ask these of nearly every size, and give the same values either way.
_ABOUT_0_AND_1 = {("!=", 0), ("!=", 1), (">", 0), (">", 1), (">=", 1), (">=", 2)}
# The places in PyTorch whose branches choose only strides, or one of two equal formulas.
_HARMLESS_PLACES = re.compile(r" in (div_rtn|_reshape_view_helper)|_prims_common")


def _matters(guard: Any) -> bool:
    if isinstance(guard, sympy.And | sympy.Or):
        return (any if isinstance(guard, sympy.And) else all)(map(_matters, guard.args))
    if not guard.is_Relational:
        return guard is not sympy.true
    has_remainder = guard.has(sympy.Mod, functions.Mod, functions.PythonMod)
    return has_remainder or (guard.canonical.rel_op, guard.canonical.rhs) not in _ABOUT_0_AND_1


def _breach(guard: Any, symbols: Symbols) -> Encoded:
    """A size that is 0 where the guard holds, and positive elsewhere."""
    if isinstance(guard, sympy.And | sympy.Or):
        tag = "max" if isinstance(guard, sympy.And) else "min"
        parts = (_breach(each, symbols) for each in guard.args)
        return functools.reduce(lambda a, b: (tag, a, b), parts)
    if not guard.is_Relational:
        raise NotLowerable(str(guard))
    a, b = guard.args
    above, below = symbols.encode_expression(a - b), symbols.encode_expression(b - a)
    excesses: dict[str, Encoded] = {
        "<=": above,
        "<": ("add", above, 1),
        ">=": below,
        ">": ("add", below, 1),
        "==": ("max", above, below),
        "!=": ("add", ("min", above, below), 1),
    }
    return "max", excesses[guard.rel_op], 0


def assumptions(symbols: Symbols, axis_names: Mapping[str, str]) -> Iterator[tuple[Encoded, str]]:
    """Each as a size that must be 0, and what to say if it is not."""
    sizes = [example_of(each.placeholder).size(each.axis).node for each in symbols.sources]
    if not sizes:
        return
    shapes, known = sizes[0].shape_env, {x for size in sizes for x in size.expr.free_symbols}
    noted = (each.expr for each in shapes.guards if not _HARMLESS_PLACES.search(str(each.sloc)))
    for guard in dict.fromkeys(map(shapes.replace, noted)):
        if guard.free_symbols <= known and _matters(guard):
            named = guard.xreplace({x: sympy.Symbol(axis_names.get(x.name, x.name)) for x in known})
            try:
                yield _breach(guard, symbols), f"this model is only for sizes with {named}"
            except NotLowerable:
                raise NotImplementedError(
                    f"the axes cannot be dynamic: the model needs {named}"
                ) from None
