"""Transformers' `Trainer` knows devices from a list. These make it follow accelerate to ours."""

from pathlib import Path
from typing import Any

import torch

from torch_ort._device import module as device_module
from torch_ort._support.patching import after_import, around, target


def _choose_the_device(module: Any) -> None:
    @around(target(module.TrainingArguments, "_setup_devices"), "func")
    def _(choose: Any, arguments: Any, /) -> Any:
        chosen, state = choose(arguments), arguments.distributed_state
        if state is None or state.device.type != "ort":
            return chosen
        arguments._n_gpu = 1  # with more, it would use DataParallel
        return state.device

    @around(module, "is_torch_bf16_gpu_available")
    def _(_is_available: Any) -> bool:
        return True


def _random_state_in(checkpoint: str, trainer: Any) -> Path:
    return Path(checkpoint) / f"rng_state_ort_{trainer.args.process_index}.pth"


def _keep_the_random_state(module: Any) -> None:
    @around(module.Trainer, "_save_rng_state")
    def _(save: Any, trainer: Any, /, output_dir: str) -> None:
        save(trainer, output_dir)
        if trainer.args.device.type == "ort":
            state = device_module.get_rng_state(trainer.args.device)
            torch.save(state, _random_state_in(output_dir, trainer))

    @around(module.Trainer, "_load_rng_state")
    def _(load: Any, trainer: Any, /, checkpoint: str | None) -> None:
        load(trainer, checkpoint)
        if checkpoint is None or trainer.args.device.type != "ort":
            return
        if (path := _random_state_in(checkpoint, trainer)).exists():  # not if it ran elsewhere
            device_module.set_rng_state(torch.load(path), trainer.args.device)


def register() -> None:
    after_import("transformers.training_args", _choose_the_device)
    after_import("transformers.trainer", _keep_the_random_state)
