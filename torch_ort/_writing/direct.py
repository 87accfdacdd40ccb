"""The table of the ATen ops that are written as ONNX's own op for them, and not by a rule.

A rule builds an op from the few that every executor has. Other tools look for the whole op, and
some ops, such as those whose sizes depend on values, have no rule. An entry gets the type of the
result, and the op's arguments with names for tensors and expressions for dynamic numbers. It
returns None for a call on which ONNX's op would differ from PyTorch's.
"""

from collections.abc import Callable
from typing import Any

Entry = Callable[..., str | list[str] | None]
DIRECT: dict[Any, Entry] = {}


def direct(*ops: Any) -> Callable[[Entry], Entry]:
    def register(entry: Entry) -> Entry:
        DIRECT.update(dict.fromkeys(ops, entry))
        return entry

    return register
