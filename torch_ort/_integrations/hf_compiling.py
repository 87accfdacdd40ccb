"""Keeps a Transformers model's head and its loss in one compiled graph."""

from typing import Any

from torch_ort._private import dynamo_config
from torch_ort._support.patching import after_import, target


def _skip_the_warning(modeling_utils: Any) -> None:
    """A model that names no loss, as GPT-2 does not, logs that it takes the default one. Dynamo
    would end its graph there, with the whole logits as a result."""
    dynamo_config.ignore_logging_functions.add(target(modeling_utils.logger, "warning_once"))


def register() -> None:
    after_import("transformers.modeling_utils", _skip_the_warning)
