"""Checks of the arguments that configure training."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


def require_number(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf, whole: bool = False
) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
        raise ValueError(f"{name} must be {'an integer' if whole else 'a number'}, not {value!r}")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value!r}")


def require_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {value!r:.80}")


def require_names(name: str, value: Any) -> None:
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
        raise ValueError(f"{name} must be a list of names, not {value!r:.80}")


def require_known(what: str, name: Any, known: Collection[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
        hint = f"; did you mean '{nearest[0]}'?" if nearest else ""
        raise ValueError(f"there is no {what} {name!r}{hint}")
