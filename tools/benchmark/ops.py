"""Times each row of the op table on the device against eager PyTorch, one call at a time.

The two sides take turns in one process. On a CPU they have one thread and are timed by process
time. A call on the device includes recording it, finding its plan and waiting for its result.
"""

import ctypes
import functools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ort
from benchmark.job import STEADY_MALLOC
from benchmark.op_cases import CASES, INDIRECT, UNTIMED, Case, Data
from benchmark.report import markdown

TABLE = Path(__file__).parents[2] / "codegen/ops.yaml"
SIDES = {"small": 64, "large": 1024}
POINTWISE_FAMILIES = "pointwise", "special", "gaussian", "gamma", "bessel", "activation"
LAPS, LAP_SECONDS = 9, 0.002


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: Sequence[Any]
    keywords: dict[str, Any]

    def on(self, device: str) -> Callable[[], Any]:
        arguments, keywords = tree_map_only(
            Tensor, lambda x: _moved(x, device), (self.arguments, self.keywords)
        )
        if "device" in keywords:
            keywords["device"] = torch.device(device)
        if "out" in keywords:
            keywords["out"] = torch.empty(0, device=device)
        return functools.partial(self.function, *arguments, **keywords)


def _moved(x: Tensor, device: str) -> Tensor:
    """An expanded tensor stays expanded."""
    compact = x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]
    return compact.to(device, copy=True).expand(x.shape)


def find_op(row: str) -> Any:
    """None if this PyTorch lacks it."""
    name, _, overload = row.partition(".")
    return getattr(getattr(torch.ops.aten, name, None), overload or "default", None)


@functools.cache
def families() -> dict[str, str]:
    """By row."""
    table = yaml.safe_load(TABLE.read_text(encoding="utf-8"))
    return {
        row: family
        for family, rows in table.items()
        for row, fields in rows.items()
        if "schema" in fields or find_op(row) is not None
    }


def _by_schema(op: Any, data: Data) -> tuple[Any, ...]:
    required = (x for x in op._schema.arguments if not x.has_default_value())
    return tuple(data.unit() if str(x.type) == "Tensor" else 0.7 for x in required)


def _call(function: Callable[..., Any], case: Case, data: Data) -> Call:
    *arguments, last = case(data)
    if isinstance(last, dict):
        return Call(function, arguments, last)
    return Call(function, [*arguments, last], {})


class _BackwardCalls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, Call] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "backward" in (row := op.name().removeprefix("aten::")) and row in families():
            self.calls[row] = Call(op, args, kwargs or {})
        return op(*args, **kwargs or {})


def _backward_calls(call: Call) -> dict[str, Call]:
    """By row: what autograd calls for the gradient of the first result."""
    arguments = list(call.arguments)
    for i, formal in enumerate(call.function._schema.arguments[: len(arguments)]):  # type: ignore[attr-defined]
        is_real = isinstance(arguments[i], Tensor) and arguments[i].is_floating_point()
        if is_real and not formal.name.startswith(("running_", "target")):
            arguments[i] = arguments[i].detach().requires_grad_()
    result = tree_leaves(call.function(*arguments, **call.keywords))[0]
    if not result.requires_grad:
        return {}
    gradient = torch.randn_like(result)
    seen = _BackwardCalls()
    with seen:
        result.backward(gradient)
    return seen.calls


Maker = Callable[[Data], Call]


def _forward_cases() -> Iterator[tuple[str, str, Maker]]:
    listed = {row for rows in UNTIMED.values() for row in rows.split()}
    for key, case in CASES.items():
        rows, opening, variant = key.partition(" (")
        for row in filter(find_op, rows.split()):
            listed |= set() if variant else {row}
            yield row, opening + variant, functools.partial(_call, find_op(row), case)
    for row, family in families().items():
        if family in POINTWISE_FAMILIES and row not in listed and "backward" not in row:
            case = functools.partial(_by_schema, find_op(row))
            yield row, "", functools.partial(_call, find_op(row), case)


def _has_backward_row(row: str) -> bool:
    stem = re.sub(r"(_forward)?(\..*)?$", "", row)
    return "backward" not in row and any(
        re.fullmatch(f"{stem}(_dense)?_backward(_data)?", other) for other in families()
    )


def _backward_case(row: str, forward: Maker, data: Data) -> Call:
    return _backward_calls(forward(data))[row]


def cases() -> dict[str, Maker]:
    """By row, with the variant after it if there is one."""
    found: dict[str, Maker] = {}
    for row, variant, make in _forward_cases():
        found[row + variant] = make
        for other in _backward_calls(make(Data(SIDES["small"]))) if _has_backward_row(row) else ():
            found.setdefault(other + variant, functools.partial(_backward_case, other, make))
    return found | {row: functools.partial(_call, *entry) for row, entry in INDIRECT.items()}


@dataclass(frozen=True)
class Timing:
    eager: float  # in seconds
    ours: float

    @property
    def speed(self) -> float:
        return self.eager / self.ours


def _lap(function: Callable[[], Any], wait: Callable[[], Any], count: int) -> float:
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    start = clock()
    for _ in range(count):
        result = function()  # it is held, or the device would not compute it
        wait()
        del result
    return (clock() - start) / count


def measure(call: Call) -> Timing:
    has_gpu = torch.cuda.is_available()
    sides = [
        (call.on("cuda"), torch.cuda.synchronize) if has_gpu else (call.on("cpu"), lambda: None),
        (call.on("ort"), torch.ort.synchronize),  # type: ignore[attr-defined]
    ]
    torch_ort.reset_stats()
    for side in sides:
        _lap(*side, 2)
    if fallbacks := torch_ort.stats()["fallbacks"]:
        raise RuntimeError(f"it falls back to {', '.join(fallbacks)}")
    counts = [1 + int(LAP_SECONDS / max(_lap(*side, 1), 1e-6)) for side in sides]
    laps = [[_lap(*side, n) for side, n in zip(sides, counts, strict=True)] for _ in range(LAPS)]
    return Timing(*map(statistics.median, zip(*laps, strict=True)))


def _summary(timings: dict[str, list[Timing]]) -> str:
    def cells(size: str, speeds: list[float]) -> list[str]:
        means = statistics.geometric_mean(speeds), statistics.median(speeds), min(speeds)
        slow = sum(speed < 0.8 for speed in speeds)
        return [size, str(len(speeds)), *(f"{mean:.2f}" for mean in means), str(slow)]

    rows = (cells(size, [x[i].speed for x in timings.values()]) for i, size in enumerate(SIDES))
    return markdown(["size", "cases", "geometric mean", "median", "least", "under 0.8"], rows)


def report(patterns: Sequence[str]) -> str:
    """Of the cases whose names match one of the regular expressions, or of all."""
    import torch_ort.eager  # noqa: F401

    def is_wanted(name: str) -> bool:
        return not patterns or any(re.search(pattern, name) for pattern in patterns)

    for option, name in (-3, "MALLOC_MMAP_THRESHOLD_"), (-1, "MALLOC_TRIM_THRESHOLD_"):
        ctypes.CDLL(None).mallopt(option, int(STEADY_MALLOC[name]))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timings: dict[str, list[Timing]] = {}
    untimed = {why: list(filter(is_wanted, rows.split())) for why, rows in UNTIMED.items()}
    for name, make in ((name, make) for name, make in cases().items() if is_wanted(name)):
        try:
            timings[name] = [measure(make(Data(side))) for side in SIDES.values()]
            print(f"{name}: {timings[name][-1].speed:.2f}", file=sys.stderr)
        except RuntimeError as error:
            untimed.setdefault(str(error).splitlines()[0], []).append(name)
    rows = (
        [f"`{name}`", *(f"{x:.2f}" for x in (a.speed, b.speed, b.eager * 1e3, b.ours * 1e3))]
        for name, (a, b) in sorted(timings.items(), key=lambda item: item[1][-1].speed)
    )
    head = "op", *(f"device / eager, {size}" for size in SIDES), "eager, ms", "device, ms"
    tables = [markdown(head, rows), _summary(timings)] if timings else []
    if reasons := [[", ".join(names), why] for why, names in untimed.items() if names]:
        tables.append(markdown(["not timed", "why"], reasons))
    return "\n\n".join(tables) or "No op's name matches."
