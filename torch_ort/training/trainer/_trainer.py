import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torch_ort._native import ops
from torch_ort._onnx.module import OnnxModule
from torch_ort.training import checkpoint
from torch_ort.training._checks import require_known, require_names, require_type
from torch_ort.training._stateful import Property
from torch_ort.training.amp import DynamicLossScaler
from torch_ort.training.checkpoint import FilePath
from torch_ort.training.optim.config import _OptimizerConfig
from torch_ort.training.trainer import _contexts, _state_dict
from torch_ort.training.trainer._model_desc import ModelDescription
from torch_ort.training.trainer._objective import LossFunction, Objective
from torch_ort.training.trainer._options import ORTTrainerOptions
from torch_ort.training.trainer._placement import choose_device, join_peers
from torch_ort.training.trainer._restoring import merge, restore
from torch_ort.training.trainer._state import State
from torch_ort.training.trainer._step_info import TrainStepInfo
from torch_ort.training.trainer._updater import Updater, group_weights


def _completed(given: ORTTrainerOptions | Mapping[str, Any] | None) -> ORTTrainerOptions:
    options = copy.copy(given) if isinstance(given, ORTTrainerOptions) else ORTTrainerOptions(given)
    precision = options.mixed_precision
    if precision.enabled and precision.loss_scaler is None:
        vars(options)["mixed_precision"] = dataclasses.replace(
            precision, loss_scaler=DynamicLossScaler()
        )
    return options


class ORTTrainer:
    """Trains a module, which it moves to the "ort" device, or an ONNX model."""

    def __init__(
        self,
        model: torch.nn.Module | onnx.ModelProto,
        model_desc: Mapping[str, Any],
        optim_config: _OptimizerConfig,
        loss_fn: LossFunction | None = None,
        options: ORTTrainerOptions | Mapping[str, Any] | None = None,
    ) -> None:
        self.train_step_info = TrainStepInfo(optim_config)
        self.model_desc, self.optim_config = ModelDescription(model_desc), optim_config
        self.options = options = _completed(options)
        self._objective = objective = Objective(model, self.model_desc, loss_fn)
        self._choose_weights()  # to raise before the model is touched
        self._device, self._result_device = choose_device(
            options.device.id, options.distributed.local_rank
        )
        join_peers(options.distributed, self._device)

        self._start_training()
        objective.to(self._device).zero_grad()
        groups, self._frozen = self._choose_weights()
        self._updater = Updater(groups, optim_config, options)
        self._replica: torch.nn.Module = objective
        if options.distributed.world_size > 1:
            with _contexts.without_gradients(self._frozen):
                self._replica = DistributedDataParallel(objective, find_unused_parameters=True)
        self._statistics = objective.statistics()
        self._examples: list[Tensor] = []

    def train_step(self, *arguments: Any, **keywords: Any) -> Any:
        """Returns the outputs, or those in `train_step_info.fetches`, and a single one bare."""
        updater, info = self._updater, self.train_step_info
        is_due = updater.is_due
        self._start_training()
        with self._step(), torch.enable_grad(), _contexts.without_gradients(self._frozen):
            with self._reducing(is_due), _contexts.restored_on_error(self._statistics):
                loss, outputs = self._forward(self._replica, arguments, keywords)
                updater.accumulate(loss)
            if is_due:
                updater.update(info)
            info.step += 1
        return self._returned(outputs)

    def eval_step(self, *arguments: Any, **keywords: Any) -> Any:
        with self._step(), _contexts.evaluating(self._objective):
            loss, outputs = self._forward(self._objective, arguments, keywords)
            loss.item()  # so that a bad batch raises here
        return self._returned(outputs)

    def save_as_onnx(self, path: FilePath, *, as_loaded: bool = False) -> None:
        """Writes what `eval_step` computes, with each weight as an initializer of its name.

        With `as_loaded`, it writes the ONNX model that the trainer was given, with its new weights.
        """
        if as_loaded:
            if not isinstance(model := self._objective.model, OnnxModule):
                raise ValueError("as_loaded needs a trainer that was given an ONNX model")
            model.save_onnx(path)
            return
        if not self._examples:
            raise RuntimeError("save_as_onnx needs a step first, to learn the inputs' dtypes")
        opset = self.options._internal_use.onnx_opset_version
        with _contexts.evaluating(self._objective):
            written = self._objective.to_onnx(self._examples, opset)
        written.save(path)

    def state_dict(self, pytorch_format: bool = False) -> dict[str, Any]:
        """A copy of the whole state, or with `pytorch_format` of the module's `state_dict()`."""
        if not pytorch_format:
            return _state_dict.nest(self._state().collect())
        weights = self._objective.model.state_dict()
        return {name: x.to("cpu", copy=True) for name, x in weights.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        restore(self._state(), _state_dict.flatten(state_dict), strict)

    def save_checkpoint(
        self,
        path: FilePath,
        user_dict: Mapping[str, Property] | None = None,
        include_optimizer_states: bool = True,
    ) -> None:
        for key, value in (user_dict or {}).items():
            require_type("a key of user_dict", key, str)
            if not isinstance(value, Property):
                raise ValueError(
                    f"user_dict['{key}'] must be an int, a float or a str, not {value!r:.80}"
                )
        contents = self._state().collect(include_optimizer_states)
        contents.add_section("user", user_dict or {})
        checkpoint.write(path, contents)

    def load_checkpoint(self, *paths: FilePath, strict: bool = True) -> dict[str, Property]:
        """Loads one file, or those of several ranks, and returns the `user_dict`."""
        if not paths:
            raise TypeError("load_checkpoint needs a path")
        contents = merge(list(map(checkpoint.read, paths)), self.options.distributed.world_rank)
        restore(self._state(), contents, strict)
        return contents.section("user")

    def _state(self) -> State:
        return State(
            self._objective.model, self._updater, self.train_step_info, self.options, self._device
        )

    def _choose_weights(self) -> tuple[list[tuple[dict[str, Any], list[Tensor]]], set[Tensor]]:
        named = dict[str, Tensor](self._objective.model.named_parameters(remove_duplicate=False))
        for name in self.options.utils.frozen_weights:
            require_known("parameter", name, named)
        frozen = {named[name] for name in self.options.utils.frozen_weights}
        return group_weights(self.optim_config, named, frozen), frozen

    def _start_training(self) -> None:
        if not self._objective.model.training:
            self._objective.train()

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        is_strict = self.options.debug.deterministic_compute
        with _contexts.deterministic() if is_strict else contextlib.nullcontext():
            yield
            ops.flush(self._device.index)

    def _reducing(self, is_due: bool) -> contextlib.AbstractContextManager[Any]:
        waits = self.options.distributed.allreduce_post_accumulation and not is_due
        if waits and isinstance(self._replica, DistributedDataParallel):
            return self._replica.no_sync()
        return contextlib.nullcontext()

    def _forward(
        self, module: torch.nn.Module, arguments: Any, keywords: Any
    ) -> tuple[Tensor, list[Tensor]]:
        names = [x.name for x in self.model_desc.outputs]
        fetches = self.train_step_info.fetches
        require_names("fetches", fetches)
        for name in fetches:
            require_known("output to fetch named", name, names)
        inputs = [x.detach().to(self._device) for x in self.model_desc.bind(arguments, keywords)]
        with torch.autocast("ort", torch.float16, self.options.mixed_precision.enabled):
            outputs = module(*inputs)
        self._examples = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in inputs]
        return outputs[self.model_desc.loss_name], [
            outputs[name].detach() for name in fetches or names
        ]

    def _returned(self, outputs: list[Tensor]) -> Any:
        moved = [x.to(self._result_device) for x in outputs]
        return moved[0] if len(moved) == 1 else moved
