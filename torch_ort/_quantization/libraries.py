"""What Transformers and PEFT would get wrong about quantized layers."""

import functools
from typing import Any

from torch import nn

from torch_ort._private import own_parameters
from torch_ort._quantization.layers import Quantized
from torch_ort._support.patching import after_import, around, target


def _save_only_adapters(model: Any, /, *positional: Any, **named: Any) -> Any:
    """`from_pretrained` would find no weights in the file, and draw random ones."""
    if not getattr(model, "_hf_peft_config_loaded", False):
        raise RuntimeError(
            "from_pretrained cannot read a model that torch_ort.quantize() has changed. "
            "Save its state_dict(), and load that into a model that is quantized in the same way"
        )
    return type(model).save_pretrained(model, *positional, **named)


def _stay_tied(*_: Any, **_named: Any) -> None:
    pass


def _train_float_copies(utilities: Any) -> None:
    """PEFT trains a copy of each of its `modules_to_save`, such as a classifier."""

    @around(target(utilities, "ModulesToSaveWrapper"), "update")
    def _(update: Any, wrapper: Any, /, adapter_name: str, **named: Any) -> Any:
        result = update(wrapper, adapter_name, **named)
        for layer in wrapper.modules_to_save[adapter_name].modules():
            if isinstance(layer, Quantized):
                layer.to_float()
        return result


def _show_embeddings(peft_model: Any) -> None:
    """Prompt tuning takes for the embedding the first layer with a parameter that has a row for
    each word. While it looks, each quantized embedding has such a parameter, with no columns."""

    @around(target(peft_model, "PeftModel"), "_setup_prompt_encoder")
    def _(set_up: Any, model: Any, /, adapter_name: str) -> Any:
        quantized = (x for x in model.modules() if isinstance(x, Quantized))
        embeddings = [x for x in quantized if issubclass(x.float_class, nn.Embedding)]
        for layer in embeddings:
            rows = layer.typed().new_empty(layer.weight_shape[0], 0)
            own_parameters(layer)["weight"] = nn.Parameter(rows)
        try:
            return set_up(model, adapter_name)
        finally:
            for layer in embeddings:
                del own_parameters(layer)["weight"]


@functools.cache
def _adapt_peft() -> None:
    after_import("peft.utils.other", _train_float_copies)
    after_import("peft.peft_model", _show_embeddings)


def adapt(model: nn.Module) -> None:
    _adapt_peft()
    for module in model.modules():
        layers = (
            [x for x in module.modules() if isinstance(x, Quantized)]
            if _is_pretrained(module)
            else []
        )
        if layers:
            vars(module)["save_pretrained"] = functools.partial(_save_only_adapters, module)
        if any(x.tied_to for x in layers):
            vars(module)["tie_weights"] = _stay_tied


def _is_pretrained(module: nn.Module) -> bool:
    """Transformers and diffusers have these classes."""
    return any(kind.__name__ in ("PreTrainedModel", "ModelMixin") for kind in type(module).__mro__)
