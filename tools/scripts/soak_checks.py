"""Long runs and large tensors. Each check has a process of its own, and a ratio to stay under."""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import torch_ort.eager
from torch_ort.training import ORTTrainer, optim

Result = tuple[float, str]  # the ratio, and the figures behind it
COUNT = 10_000
DESCRIPTION = {
    "inputs": [("x", ["batch", "width"]), ("y", ["batch"])],
    "outputs": [("loss", [], True)],
}


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def memory_growth(step: Callable[[int], object]) -> Result:
    """From when the caches are full."""
    for number in range(COUNT):
        if number == COUNT // 5:
            early = resident_mib()
        step(number)
    return (
        resident_mib() / early,
        f"{early:.0f} MiB at a fifth, and {resident_mib():.0f} at the end",
    )


def time_growth(op: Callable[[int], object], count: int) -> Result:
    """Nothing is read meanwhile."""
    laps = []
    for lap in range(10):
        start = time.perf_counter()
        for number in range(lap * count // 10, (lap + 1) * count // 10):
            op(number)
        laps.append((time.perf_counter() - start) / (count // 10) * 1e6)
    early, late = statistics.mean(laps[1:5]), statistics.mean(laps[6:])
    return late / early, f"{early:.1f} µs an op in tenths 2 to 5, and {late:.1f} in the last four"


def training_steps() -> Result:
    layers = torch.nn.Linear(32, 256), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(256, 8)
    options = {"lr_scheduler": optim.CosineWarmupLRScheduler(COUNT)}
    loss = torch.nn.CrossEntropyLoss()
    trainer = ORTTrainer(
        torch.nn.Sequential(*layers), DESCRIPTION, optim.AdamConfig(), loss, options
    )

    def step(number: int) -> None:
        x = torch.randn(48 + number % 16, 32)
        trainer.train_step(x, x[:, :8].argmax(1))

    return memory_growth(step)


def distinct_graphs() -> Result:
    ops = (
        torch.sin,
        torch.cos,
        torch.tanh,
        torch.sigmoid,
        torch.neg,
        torch.abs,
        torch.atan,
        torch.erf,
        torch.square,
        torch.relu,
    )

    def step(number: int) -> None:
        expected = torch.rand(64)
        actual = expected.to("ort")
        for digit in f"{number:04}":
            actual, expected = ops[int(digit)](actual), ops[int(digit)](expected)
        torch.testing.assert_close(actual.cpu(), expected)

    result = memory_growth(step)
    assert torch_ort.stats()["graphs_lowered"] == COUNT
    return result


def pending_ops() -> Result:
    x = torch.zeros(64, device="ort")
    result = time_growth(lambda _: x.add_(1), 10 * COUNT)
    assert x[0].item() == 10 * COUNT
    return result


def view_writes() -> Result:
    x = torch.zeros(COUNT, 8, device="ort")
    for _ in range(2):  # The first round compiles.
        x.zero_()
        torch.accelerator.synchronize()
        result = time_growth(lambda number: x[number].add_(number), COUNT)
    assert torch.equal(x.cpu(), torch.arange(COUNT, dtype=x.dtype)[:, None].expand(-1, 8))
    return result


def large_tensor() -> Result:
    """It takes 9 GB. The ratio is the share of answers that are wrong."""
    rows, columns = (torch.arange(size, device="ort") for size in (2**16 + 1, 2**15))
    x = (rows == len(rows) - 1).float()[:, None] * (columns == len(columns) - 3)
    torch.accelerator.synchronize()
    x.mul_(4).add_(1)
    answers = [
        x[-1, -4:].tolist() == [1, 5, 1, 1],
        x.amax(1)[-2:].tolist() == [1, 5],
        (x.sum(0)[-4:] - len(rows)).tolist() == [0, 4, 0, 0],
        x.view(-1)[torch.tensor([0, x.numel() - 3]).to("ort")].tolist() == [1, 5],
        x.argmax().item() == x.numel() - 3,
        (x - 1).sum().item() == 4,
        (x @ torch.ones_like(x[0]) - len(columns))[-2:].tolist() == [0, 4],
        torch_ort.stats()["fallbacks"] == {},
    ]
    return 1 - statistics.mean(answers), f"{x.numel():,} elements: {answers}"


def large_checkpoint() -> Result:
    """The ratio is the process's peak memory, less what the imports took, to the file's size."""
    before = resident_mib()
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="ort") for _ in range(48)))
    trainer = ORTTrainer(model, DESCRIPTION, optim.SGDConfig(), torch.nn.CrossEntropyLoss())
    sums = [x.sum().item() for x in model.parameters()]
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "large.ckpt"), time.perf_counter()
        trainer.save_checkpoint(path)
        saved = time.perf_counter()
        for weight in model.parameters():
            weight.detach().zero_().sum().item()
        trainer.load_checkpoint(path)
        size, loaded = path.stat().st_size / 2**20, time.perf_counter()
    assert [x.sum().item() for x in model.parameters()] == sums
    times = f"saved in {saved - start:.0f} s and loaded in {loaded - saved:.0f} s"
    return (peak_mib() - before) / size, f"{size:,.0f} MiB, {times}"


LIMITS = {
    training_steps: 1.03,
    distinct_graphs: 1.03,
    pending_ops: 1.3,
    view_writes: 1.3,
    large_tensor: 0,
    large_checkpoint: 1.3,
}


def main() -> int:
    checks = {check.__name__: check for check in LIMITS}
    parser = argparse.ArgumentParser("tools/soak", description=__doc__)
    parser.add_argument("--check", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--executor", default=torch_ort.executor())
    options = parser.parse_args()
    os.environ["TORCH_ORT_EXECUTOR"] = options.executor
    failures = 0
    for name in options.check:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ratio, figures = pool.submit(checks[name]).result()
        limit = LIMITS[checks[name]]
        failures += ratio > limit
        print(
            f"{name}: {ratio:.2f}, {'over' if ratio > limit else 'within'} {limit}. {figures}",
            flush=True,
        )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
