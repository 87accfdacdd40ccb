"""Puts the contents of a checkpoint back into a trainer."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ort._device import module as device_module
from torch_ort.training.checkpoint import Contents, Stored
from torch_ort.training.trainer._state import MOMENTS, WEIGHT_KINDS, State
from torch_ort.training.trainer._step_info import TrainStepInfo

Change = Callable[[], object]


def merge(shards: Sequence[Contents], rank: int) -> Contents:
    """Where they differ, as in a batch norm's statistics, this rank's own counts, or the first."""
    for shard in shards:
        if shard.section("train_step_info") != shards[0].section("train_step_info"):
            steps = [each.properties.get("train_step_info/step") for each in shards]
            raise ValueError(f"the files are not shards of one checkpoint: their steps are {steps}")
    merged = Contents()
    own = [x for x in shards if x.properties.get("trainer_options/world_rank") == rank]
    for shard in (*reversed(shards), *own):
        merged.tensors |= shard.tensors
        merged.properties |= shard.properties
    return merged


def restore(state: State, contents: Contents, strict: bool) -> None:
    """Nothing changes until everything has been checked."""
    changes = [*_weight_changes(state, contents, strict), *_generator_changes(state, contents)]
    if _has_optimizer(state, contents, strict):
        changes += _moment_changes(state, contents, strict)
    changes += _progress_changes(state, contents)
    changes += _gradient_changes(state, contents)
    for change in changes:
        change()


def _require_kind(name: str, value: object, like: object) -> None:
    if isinstance(value, str) != isinstance(like, str):
        kind = "a string" if isinstance(like, str) else "a number"
        raise ValueError(f"'{name}' was saved as {value!r}, but must be {kind}")


def _progress_changes(state: State, contents: Contents) -> Iterator[Change]:
    """The step counts, the scheduler and the loss scaler."""
    counts: dict[str, Any] = contents.section("train_step_info")
    for name, value in counts.items():
        if name not in ("step", "optimization_step", "all_finite"):
            raise ValueError(f"'train_step_info/{name}' is no property of a trainer")
        _require_kind(f"train_step_info/{name}", value, 0)
    if "all_finite" in counts:
        counts["all_finite"] = bool(counts["all_finite"])
    TrainStepInfo(state.info.optimizer_config, **counts)  # which checks their ranges
    yield from (partial(setattr, state.info, name, value) for name, value in counts.items())
    for section, owner in state.owners().items():
        if saved := contents.section(section):
            own = owner.state_dict()
            for name in saved.keys() & own.keys():
                _require_kind(f"{section}/{name}", saved[name], own[name])
            copy.copy(owner).load_state_dict(saved)  # which a subclass may refuse
            yield partial(owner.load_state_dict, saved)
    if state.options.lr_scheduler and counts:
        saved = contents.section("last_lr")
        for key, rate in saved.items():
            _require_kind(f"last_lr/{key}", rate, 0)
        rates = [float(saved[key]) for key in sorted(saved, key=int)]
        yield partial(setattr, state.options.lr_scheduler, "_last_lr", rates)


def _require_like(name: str, stored: Stored, like: Tensor) -> None:
    if (stored.like.shape, stored.like.dtype) != (like.shape, like.dtype):
        raise ValueError(
            f"'{name}' was saved as {stored.like.dtype} of shape {list(stored.like.shape)}, "
            f"but the trainer's is {like.dtype} of shape {list(like.shape)}"
        )


def _assign(target: Tensor, stored: Stored) -> Tensor:
    with torch.no_grad():
        target.copy_(stored.read())
    device_module.synchronize(target.device)  # so that no upload waits in memory
    return target


def _generator_changes(state: State, contents: Contents) -> Iterator[Change]:
    for name, generator in state.generators().items():
        if stored := contents.tensors.get(name):
            _require_like(name, stored, generator.get_state())
            try:
                torch.Generator(generator.device).set_state(stored.read())
            except RuntimeError as error:
                raise ValueError(f"'{name}' is no state of a generator: {error}") from error
            yield partial(generator.set_state, stored.read())


def _weight_changes(state: State, contents: Contents, strict: bool) -> Iterator[Change]:
    parts = {key: key.partition("/") for key in contents.tensors}
    saved = {
        name: contents.tensors[key]
        for key, (kind, _, name) in parts.items()
        if kind in WEIGHT_KINDS
    }
    aliases = state.model.state_dict(keep_vars=True)
    covered = {aliases[name] for name in saved if name in aliases}
    missing = [name for name, x in state.weights().items() if x not in covered]
    unexpected = [name for name in saved if name not in aliases]
    if strict and (missing or unexpected):
        raise ValueError(
            f"the weights are not the model's. Missing: {missing}. Unexpected: {unexpected}."
        )
    for name in saved.keys() & aliases.keys():
        _require_like(name, saved[name], aliases[name])
        yield partial(_assign, aliases[name], saved[name])


def _has_optimizer(state: State, contents: Contents, strict: bool) -> bool:
    saved = contents.properties.get("trainer_options/optimizer_name")
    own = state.info.optimizer_config.name
    if strict and saved not in (None, own):
        raise ValueError(f"the state is that of {saved}, not {own}; strict=False loads the rest")
    return saved == own


def _moment_changes(state: State, contents: Contents, strict: bool) -> Iterator[Change]:
    states = state.updater.shard.state

    def load(weight: Tensor, step: int, moments: dict[str, Stored]) -> None:
        states.pop(weight, None)
        if moments:
            states[weight] = {
                key: _assign(torch.empty_like(weight), x) for key, x in moments.items()
            }
            states[weight]["step"] = step

    for name, weight in state.shard().items():
        counter = contents.tensors.get(f"Step/{name}")
        if counter is None:
            if strict and f"frozen/{name}" not in contents.tensors:
                raise ValueError(
                    f"'{name}' has no optimizer state; with ZeRO, pass every rank's file"
                )
            yield partial(load, weight, 0, {})
            continue
        step, moments = int(counter.read()), {}
        for kind, key in MOMENTS.items() if step else ():
            if f"{kind}/{name}" not in contents.tensors:
                raise ValueError(f"{kind} of '{name}' is missing")
            moments[key] = contents.tensors[f"{kind}/{name}"]
            _require_like(f"{kind}/{name}", moments[key], weight)
        yield partial(load, weight, step, moments)


def _gradient_changes(state: State, contents: Contents) -> Iterator[Change]:
    saved, distributed = contents.section("accumulation"), state.options.distributed
    for name, value in saved.items():
        _require_kind(f"accumulation/{name}", value, 0)
    owner = "all" if not saved or "all" in saved else str(distributed.world_rank)
    same_world = contents.properties.get("trainer_options/world_size") == distributed.world_size
    if owner != "all" and not (same_world and owner in saved):
        raise ValueError(
            "the state was saved between two updates, when each rank had gradients of its "
            "own; it takes as many ranks, each with its own file, to continue"
        )

    def load(weight: Tensor, stored: Stored | None) -> None:
        weight.grad = stored and _assign(torch.empty_like(weight), stored)

    trained = set(state.updater.weights)
    for name, weight in state.weights().items():
        if weight in trained:
            if stored := contents.tensors.get(f"gradient_{owner}/{name}"):
                _require_like(f"the gradient of {name}", stored, weight)
            yield partial(load, weight, stored)
    yield partial(
        vars(state.updater).update,
        accumulated=saved.get("batches", 0),
        scale=saved.get("scale", 1.0),
    )
