"""Replays the decoding step of Transformers' `generate`, where Transformers would compile it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch_ort._integrations.caches import is_cache
from torch_ort._jit.replayer import Replayer
from torch_ort._support.patching import after_import, around


def _call(model: Any, /, **inputs: Any) -> Any:
    return model(**inputs)


def _layers_in(inputs: dict[str, Any]) -> list[Any]:
    """Those of the decoder's own cache."""
    caches = (getattr(x, "self_attention_cache", x) for x in inputs.values() if is_cache(x))
    return [layer for cache in caches for layer in cache.layers]


@functools.cache
def _unfilled_window(static_layer: type) -> type:
    return type("UnfilledWindow", (static_layer,), {"is_sliding": True})


@contextlib.contextmanager
def _as_static_layers(windows: list[Any], tokens: int) -> Iterator[None]:
    """A sliding window counts its tokens in a Python int, which a replay would not advance. Until
    it is full, it does what its base class does, whose count is a tensor."""
    before = [(type(x), vars(x).pop("cumulative_length_int")) for x in windows]
    added = 0
    try:
        for window in windows:
            window.__class__ = _unfilled_window(type(window).__base__)
        yield
        added = tokens
    finally:
        for window, (kind, count) in zip(windows, before, strict=True):
            window.__class__, window.cumulative_length_int = kind, count + added


def _step(model: Any, replayer: Replayer, /, **inputs: Any) -> Any:
    windows = [x for x in _layers_in(inputs) if hasattr(x, "cumulative_length_int")]
    if not windows:
        return replayer(model, **inputs)
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if ids is None or not all(
        type(x).__name__ == "StaticSlidingWindowLayer"
        and x.cumulative_length_int + ids.size(1) <= x.max_cache_len
        for x in windows
    ):
        return model(**inputs)
    with _as_static_layers(windows, ids.size(1)):
        return replayer(model, **inputs)


def _wants_a_compiler(compile_config: Any) -> bool:
    return compile_config is not None and bool(compile_config._compile_all_devices)


def _patch_switch(utilities: Any) -> None:
    @around(utilities.GenerationMixin, "_valid_auto_compile_criteria")
    def is_step_fixed(decide: Any, model: Any, /, model_kwargs: Any, generation_config: Any) -> Any:
        if model.device.type != "ort" or _wants_a_compiler(generation_config.compile_config):
            return decide(model, model_kwargs, generation_config)
        layers = _layers_in(model_kwargs)
        is_static = bool(layers) and all(x.is_compileable for x in layers)
        return is_static and not generation_config.disable_compile


def _patch_compiler(modeling: Any) -> None:
    @around(modeling.PreTrainedModel, "get_compiled_call")
    def replaying_call(compiled_call: Any, model: Any, /, compile_config: Any) -> Any:
        if model.device.type != "ort" or _wants_a_compiler(compile_config):
            return compiled_call(model, compile_config)
        if "_ort_step" not in vars(model):
            vars(model)["_ort_step"] = Replayer(_call, "a decoding step", is_unasked=True)
        return functools.partial(_step, model, vars(model)["_ort_step"])


def register() -> None:
    after_import("transformers.generation.utils", _patch_switch)
    after_import("transformers.modeling_utils", _patch_compiler)
