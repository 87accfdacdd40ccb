from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Subject:
    """What is exported from the first call, and checked on all of them."""

    model: Callable[..., Any]
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]
    dynamic_axes: dict[Any, dict[int, str]] = field(default_factory=dict)
    has_values: bool = True  # False if they are random, or left as they were in memory
