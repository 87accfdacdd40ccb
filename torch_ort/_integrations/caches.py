"""What export has to know of the caches of Transformers, beyond their being objects."""

from typing import Any

import torch


def is_cache(x: Any) -> bool:
    """Or a layer of one."""
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(x).__mro__)


def is_state(x: Any, attribute: str) -> bool:
    """A sliding window also keeps its fixed length as a tensor."""
    return attribute != "_sliding_window_tensor" or not is_cache(x)


def count_entries(layer: Any, example: Any) -> None:
    """A count of tokens that is a Python int would be a constant of the model."""
    keys = getattr(layer, "keys", None) if is_cache(layer) else None
    for name, count in vars(example).items() if isinstance(keys, torch.Tensor) else ():
        if name.startswith("cumulative_length") and type(count) is int:
            if count != example.keys.size(-2):
                raise NotImplementedError(
                    f"a {type(layer).__name__} that has seen {count} tokens and holds "
                    f"{example.keys.size(-2)} cannot be an input, since that count is no tensor; "
                    "pass a DynamicCache() that was made without a config"
                )
            setattr(layer, name, layer.keys.size(-2))
