"""Writes docs/reference.md from the signatures and docstrings of the public names."""

import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch_ort
import torch_ort.training

PAGE = Path(__file__).parents[2] / "docs/reference.md"
MODULES = torch_ort, torch_ort.training, torch_ort.training.optim, torch_ort.training.amp
HEADER = """# API reference

`python tools/scripts/api_reference.py` writes this page from the docstrings. The functions of
`torch.ort` are [listed with the device](device.md#torchort).
"""


def _arguments(function: Any) -> str:
    """The signature without its annotations, and with no default that would print an address."""
    shown = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(shown)))


def _own_text(item: Any) -> str:
    text = inspect.cleandoc(item.__doc__ or "")
    return "" if text.startswith(f"{item.__name__}(") else text  # as dataclasses make it up


def _members(kind: type) -> Iterator[str]:
    if issubclass(kind, enum.Enum | dict):
        names = kind.__members__ if issubclass(kind, enum.Enum) else kind.__annotations__
        yield ", ".join(f"`{name}`" for name in names)
        return
    for name, member in vars(kind).items():
        if inspect.isfunction(member) and not name.startswith("_"):
            text = " ".join(_own_text(member).split())
            yield f"- `{name}{_arguments(member)}`" + (f": {text}" if text else "")


def _entry(name: str, item: Any) -> Iterator[str]:
    yield f"### `{name}`"
    is_class = inspect.isclass(item)
    if not (is_class and issubclass(item, enum.Enum | dict)):
        yield f"`{name}{_arguments(item.__init__ if is_class else item)}`"
    yield _own_text(item)
    yield "\n".join(_members(item)) if is_class else ""


def _public(module: ModuleType) -> dict[str, Any]:
    """Without `__all__`, the classes and functions that it defines."""
    own = [name for name, x in vars(module).items() if inspect.getmodule(x) is module]
    named = {name: getattr(module, name) for name in getattr(module, "__all__", own)}
    return {name: x for name, x in named.items() if callable(x) and not name.startswith("_")}


def page() -> str:
    parts, seen = [HEADER.strip()], set()
    for module in MODULES:
        parts.append(f"## `{module.__name__}`")
        for name, item in _public(module).items():
            if item not in seen:
                seen.add(item)
                parts += filter(None, _entry(name, item))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
