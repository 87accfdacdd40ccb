"""Compares a contender's whole answers with eager PyTorch's, in an untimed run without dropout.

How far two right answers may lie apart depends on the model: a deep network of random weights can
turn a rounding error into percents. So eager PyTorch also runs with its weights nudged by about a
rounding error, and the bound grows by a multiple of the difference that this makes.
"""

import dataclasses
import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_update
from torch.utils._pytree import tree_map_only

from benchmark.workloads import Setup, Step, Workload

Tensors = dict[str, torch.Tensor]

# Enough for weights to be frozen and plans to be replayed.
INFERENCE_STEPS = 12
TRAINING_STEPS = 8
NEW_STEPS = 3  # and as many after a restart
# Each training step starts from the first weights times one of these. So contenders cannot drift
# apart, and the gradient of the step before is still a wrong one.
SCALES = (1.0, 0.8, 1.2)
CHECKED_TRAINING_STEPS = (0, TRAINING_STEPS - 1)
NOISE_FACTOR = 3
UPDATE_TOLERANCE = 1e-3
# In place of an optimizer's own, if it has one, whose effect would be less than a rounding error.
WEIGHT_DECAY = 10.0


@dataclass(frozen=True)
class Tolerance:
    nudge: float
    # As shares of a tensor's norm. A gradient moves more, whenever a ReLU's input changes sign.
    answer: float
    gradient: float


FLOAT32 = Tolerance(2**-20, answer=1e-4, gradient=1e-2)
BFLOAT16 = Tolerance(2**-8, answer=3e-2, gradient=5e-2)


@dataclass
class Comparison:
    tensors: int = 0
    undecided: int = 0  # those for which zeros would have passed too
    worst: float = 0  # the largest error, as a share of its bound
    wrong: list[str] = field(default_factory=list)

    def add(
        self, name: str, actual: torch.Tensor | None, expected: torch.Tensor, bound: float
    ) -> None:
        self.tensors += 1
        if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            self.wrong.append(f"{name} is missing, or has another shape or dtype")
            return
        error, size = distance(actual, expected), norm(expected)
        self.undecided += size <= bound
        if not error <= bound:
            self.wrong.append(
                f"{name} is off by {error:.3g} in {size:.3g}; the bound is {bound:.3g}"
            )
        elif error > 0:
            self.worst = max(self.worst, error / bound)


def norm(x: torch.Tensor) -> float:
    flat = x.float().flatten()
    return math.sqrt(flat @ flat)


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return norm(a.float() - b)


def on_cpu(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), tree)


class UpdateCheck:
    """Repeats an optimizer's step on the CPU, from the same weights, gradients and state.

    Eager's own update would not do: Adam turns a gradient that is all rounding into a full step.
    """

    def __init__(self, weights: Tensors, comparison: Comparison, label: str) -> None:
        self.weights, self.comparison, self.label = weights, comparison, label
        self.gradients: Tensors = {}

    def before(self, optimizer: Any, *_: object) -> None:
        for group in optimizer.param_groups:
            group["weight_decay"] = group["weight_decay"] and WEIGHT_DECAY
        self.gradients = on_cpu({name: x.grad for name, x in self.weights.items()})
        self.start = on_cpu(self.weights)
        self.optimizer, self.state = optimizer, on_cpu(optimizer.state_dict())

    def compare(self) -> None:
        if not self.gradients:
            self.comparison.wrong.append(f"{self.label}: the optimizer took no step")
            return
        expected = on_cpu(self.start)
        for name, weight in expected.items():
            weight.grad = self.gradients[name]
        reference = type(self.optimizer)(expected.values())
        reference.load_state_dict(self.state)
        reference.step()
        for name, weight in self.weights.items():
            start = self.start[name]
            update = expected[name] - start
            bound = UPDATE_TOLERANCE * norm(update) + 2 * torch.finfo(start.dtype).eps * norm(start)
            label = f"{self.label}, update of {name}"
            self.comparison.add(label, on_cpu(weight) - start, update, bound)
            state = on_cpu(self.optimizer.state[weight])
            for key, value in reference.state[expected[name]].items():
                bound = UPDATE_TOLERANCE * norm(value)
                self.comparison.add(f"{self.label}, {key} of {name}", state.get(key), value, bound)


class Run:
    """A workload, built without dropout and with its weights nudged by a given share."""

    def __init__(self, workload: Workload, setup: Setup, nudge: float = 0) -> None:
        self.workload, self.weights, self.buffers = workload, Tensors(), Tensors()

        @torch.no_grad()
        def prepare(model: Any) -> Any:
            if isinstance(model, torch.nn.Module):
                self.weights = dict(model.named_parameters())
                self.buffers = dict(model.named_buffers())
                for layer in model.modules():
                    if isinstance(layer, torch.nn.Dropout):
                        layer.p = 0.0
            with torch.random.fork_rng([]):  # the inputs may still be drawn
                for weight in self.weights.values() if nudge else ():
                    weight.copy_(weight * (1 + nudge * torch.randn_like(weight, dtype=torch.float)))
            return setup.wrap(model)

        self.step: Step = workload.build(dataclasses.replace(setup, wrap=prepare))

    def answers(self, updates: Comparison | None = None) -> Iterator[tuple[str, Tensors]]:
        """Those of each step that is checked. Given `updates`, it adds those to that."""
        if self.workload.trains:
            yield from self._training_answers(updates)
        elif self.step.restart is None:
            for index in range(INFERENCE_STEPS):
                yield f"step {index}", {"answer": self.step.run()}
        else:
            for label in ("step", "repeated step"):
                for index in range(NEW_STEPS):
                    yield f"{label} {index}", {"answer": self.step.run()}
                self.step.restart()

    def _training_answers(self, updates: Comparison | None) -> Iterator[tuple[str, Tensors]]:
        first = {name: weight.detach().clone() for name, weight in self.weights.items()}
        first_buffers = {name: buffer.clone() for name, buffer in self.buffers.items()}
        for index in CHECKED_TRAINING_STEPS if updates is None else range(TRAINING_STEPS):
            with torch.no_grad():
                for name, weight in self.weights.items():
                    weight.mul_(0).add_(first[name], alpha=SCALES[index % len(SCALES)])
                for name, buffer in self.buffers.items():
                    buffer.copy_(first_buffers[name])
            if index not in CHECKED_TRAINING_STEPS:
                self.step.run()
                continue
            check = UpdateCheck(self.weights, updates or Comparison(), f"step {index}")
            with before_each_update(check.before):
                loss = self.step.run().cpu()
            if updates is not None:
                check.compare()
            gradients = {f"gradient of {name}": x for name, x in check.gradients.items()}
            buffers = {f"buffer {name}": on_cpu(x) for name, x in self.buffers.items()}
            yield f"step {index}", {"loss": loss, **gradients, **buffers}


class Reference:
    """Eager PyTorch's answers, each with how far from it another may be."""

    def __init__(self, workload: Workload, eager: Setup) -> None:
        self.workload = workload
        self.answers = dict(Run(workload, eager).answers())
        gc.collect()  # a Run and its model refer to each other
        tolerance = BFLOAT16 if eager.half else FLOAT32
        self.bounds = {
            step: _bounds(self.answers[step], nudged, tolerance)
            for step, nudged in Run(workload, eager, tolerance.nudge).answers()
        }

    def compare(self, setup: Setup) -> Comparison:
        comparison = Comparison()
        for step, actual in Run(self.workload, setup).answers(comparison):
            for name, expected in self.answers[step].items():
                comparison.add(
                    f"{step}, {name}", actual.get(name), expected, self.bounds[step][name]
                )
        return comparison


def _bounds(answers: Tensors, nudged: Tensors, tolerance: Tolerance) -> dict[str, float]:
    sizes = {name: norm(x) for name, x in answers.items()}
    gradients = [name for name in answers if name.startswith("gradient")]
    largest = max((sizes[name] / math.sqrt(answers[name].numel()) for name in gradients), default=0)

    def floor(name: str, noise: float) -> float:
        """For a tensor that is zero but for rounding, and so only has to be as small."""
        if name.endswith("running_mean"):  # it rounds at the scale of its data
            return tolerance.nudge * norm(answers[name.removesuffix("mean") + "var"].sqrt())
        if name in gradients and 2 * noise >= sizes[name]:  # as a key bias's gradient is
            return tolerance.nudge * largest * math.sqrt(answers[name].numel())
        return 0

    def bound(name: str, x: torch.Tensor) -> float:
        if not x.is_floating_point():
            return 0
        noise = distance(nudged[name], x)
        share = tolerance.gradient if name in gradients else tolerance.answer
        return NOISE_FACTOR * noise + share * sizes[name] + floor(name, noise)

    return {name: bound(name, x) for name, x in answers.items()}
