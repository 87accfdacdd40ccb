"""Spares export a second trace of a Transformers model."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def without_kernel_choices(
    unrecorded: Callable[[], contextlib.AbstractContextManager[None]],
) -> Iterator[None]:
    """The "sdpa" attention asks whether there is one query. Unless that decides on a causal mask,
    both answers give the same values, so such a call is made inside `unrecorded()`."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        yield
        return
    functions = modeling.ALL_ATTENTION_FUNCTIONS
    sdpa = functions["sdpa"]
    if sdpa is not modeling.sdpa_attention_forward:  # it is the user's own
        yield
        return

    def attend(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *more: Any, **named: Any
    ) -> Any:
        is_causal = named.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        may_be_causal = attention_mask is None and (is_causal or more)
        with contextlib.nullcontext() if may_be_causal else unrecorded():
            return sdpa(module, query, key, value, attention_mask, *more, **named)

    functions["sdpa"] = attend
    try:
        yield
    finally:
        del functions["sdpa"]  # which uncovers the registered one
