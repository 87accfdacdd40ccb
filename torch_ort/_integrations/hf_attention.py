"""Spares export the further traces of a Transformers model at sizes of 0 and 1."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch_ort._support.thread_patches import replaced

Context = contextlib.AbstractContextManager[None]


def _attention_unrecorded(modeling: Any, unrecorded: Callable[[], Context]) -> Context:
    """The "sdpa" attention asks whether there is one query. Unless that decides on a causal mask,
    both answers give the same values."""
    table, sdpa = type(modeling.ALL_ATTENTION_FUNCTIONS), modeling.sdpa_attention_forward
    look_up = table.__getitem__

    def attend(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *more: Any, **named: Any
    ) -> Any:
        is_causal = named.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        may_be_causal = attention_mask is None and (is_causal or more)
        with contextlib.nullcontext() if may_be_causal else unrecorded():
            return sdpa(module, query, key, value, attention_mask, *more, **named)

    def entry(functions: Any, name: str) -> Any:
        found = look_up(functions, name)
        return attend if found is sdpa else found

    return replaced(table, "__getitem__", entry)


def _length_unrecorded(layer: Any, unrecorded: Callable[[], Context]) -> Context:
    """A cache asks whether it is empty, and then gives 0 for a length that is 0."""
    get_length = layer.get_seq_length

    def length(*arguments: Any) -> Any:
        with unrecorded():
            return get_length(*arguments)

    return replaced(layer, "get_seq_length", length)


@contextlib.contextmanager
def without_idle_branches(unrecorded: Callable[[], Context]) -> Iterator[None]:
    """The functions whose branches on sizes change no result are called inside `unrecorded()`."""
    with contextlib.ExitStack() as stack:
        if modeling := sys.modules.get("transformers.modeling_utils"):
            stack.enter_context(_attention_unrecorded(modeling, unrecorded))
        if layer := getattr(sys.modules.get("transformers.cache_utils"), "DynamicLayer", None):
            stack.enter_context(_length_unrecorded(layer, unrecorded))
        yield
