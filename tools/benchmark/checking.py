"""Checks the answers of each workload in a process of its own, several at a time."""

import contextlib
import functools
import gc
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch

from benchmark.answers import Reference
from benchmark.contenders import LABELS, OTHER_SIDES, Machine, label_of, set_up
from benchmark.entries import absence, enters
from benchmark.job import Failure, Job
from benchmark.precisions import FLOATS, Precision
from benchmark.workloads import WORKLOADS

MOST_UNDECIDED = 0.25  # as a share of the tensors


@dataclass(frozen=True)
class Check:
    workload: str
    contender: str
    precision: Precision

    def __str__(self) -> str:
        return f"{self.workload}, {label_of(self.contender)}, {self.precision}"

    @property
    def half(self) -> bool:
        return self.precision == "bfloat16"


@dataclass(frozen=True)
class Verdict:
    check: Check
    passed: bool
    detail: str

    def cells(self) -> list[str]:
        gist = self.detail.strip().rpartition("\n")[2]
        return [str(self.check), f"{'right' if self.passed else 'WRONG'}: {gist}"]


def judge(reference: Reference, check: Check, machine: Machine) -> Verdict:
    import torch_ort

    torch_ort.reset_stats()
    with set_up(check.contender, reference.workload, machine, check.precision) as setup:
        comparison = reference.compare(setup)
    stats, wrong = torch_ort.stats(), comparison.wrong
    if stats["fallbacks"]:
        wrong.insert(0, f"it fell back: {stats['fallbacks']}")
    is_ours = check.contender in ("device", "jit", *OTHER_SIDES) or (
        check.contender == "compile" and reference.workload.compiles
    )
    if is_ours and stats["graphs_run"] == 0:
        wrong.insert(0, "it ran no graph")
    if check.contender == "jit" and stats["calls_replayed"] == 0:
        wrong.insert(0, f"it replayed no call: {stats['not_replayed']}")
    # Rounding in bfloat16 swamps many gradients of a deep network, so there it is only reported.
    if not check.half and comparison.undecided >= MOST_UNDECIDED * comparison.tensors:
        wrong.append(f"zeros would pass for {comparison.undecided} of {comparison.tensors} tensors")
    if wrong:
        return Verdict(check, False, "\n".join([*wrong[:20], f"{len(wrong)} faults; {wrong[0]}"]))
    detail = (
        f"{comparison.tensors} tensors, at most {comparison.worst:.2f} of their bounds; "
        f"zeros would pass for {comparison.undecided}; {stats['graphs_replayed']} replays"
    )
    return Verdict(check, True, detail)


def verdicts(checks: Sequence[Check], machine: Machine, threads: int) -> Iterator[Verdict]:
    """The checks are of one workload and one precision."""
    import torch_ort  # noqa: F401  # before the first backward(), as the device needs

    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = False
    if machine.executor == "cuda-host":
        torch.backends.mkldnn.set_flags(False)  # on most processors, it has no bfloat16 LSTM
    workload = WORKLOADS[checks[0].workload]
    with set_up("eager", workload, machine, checks[0].precision) as eager:
        reference = Reference(workload, eager)
    for check in checks:
        gc.collect()
        torch.cuda.empty_cache()  # other workloads share the GPU
        try:
            yield judge(reference, check, machine)
        except Exception:
            yield Verdict(check, False, traceback.format_exc())


def checks_of(
    workload: str, contenders: Sequence[str], machine: Machine, precisions: Sequence[Precision] = ()
) -> list[Check]:
    """By default, a GPU is also checked in float32, which hides much less than bfloat16."""
    precisions = precisions or (["float32"] if machine.executor == "cpu" else FLOATS)
    return [
        Check(workload, contender, precision)
        for contender in (*LABELS, *OTHER_SIDES)
        for precision in FLOATS
        if contender in contenders and precision in precisions
        if enters(contender, workload, precision, machine)
        if not absence(contender, workload, precision)
    ]


def check_answers(
    workloads: Sequence[str],
    contenders: Sequence[str],
    machine: Machine,
    jobs: int,
    seconds: float,
    precisions: Sequence[Precision] = (),
) -> Iterator[Verdict]:
    """Yields each verdict as it comes. `seconds` is the limit for one."""
    # A process can give its device only one set of options.
    groups = defaultdict(list)
    for each in (x for name in workloads for x in checks_of(name, contenders, machine, precisions)):
        side = each.contender if each.contender in OTHER_SIDES else None
        groups[each.workload, each.half, side].append(each)
    waiting = list(groups.values())
    running: dict[Job, tuple[list[Check], float]] = {}
    threads = math.ceil(torch.get_num_threads() / jobs)

    def fits(new: list[Check]) -> bool:
        firsts = [new[0], *(checks[0] for checks, _ in running.values())]
        gib = sum(WORKLOADS[each.workload].gpu_gib * (1.5 if each.half else 2.5) for each in firsts)
        return not running or machine.has_room_for(gib)

    with contextlib.ExitStack() as cleanup:
        while waiting or running:
            while len(running) < jobs and (checks := next(filter(fits, waiting), [])):
                waiting.remove(checks)
                job = Job(functools.partial(verdicts, checks, machine, threads))
                cleanup.callback(job.close)
                running[job] = checks, time.monotonic() + seconds
            wait([job.connection for job in running], timeout=1)
            for job, (checks, deadline) in list(running.items()):
                if not job.connection.poll() and time.monotonic() < deadline:
                    continue
                try:
                    verdict = job.receive(1)
                except Failure as failure:
                    verdict = Verdict(checks[0], False, failure.describe())
                yield verdict
                del running[job]
                if verdict.passed and checks[1:]:
                    running[job] = checks[1:], time.monotonic() + seconds
                    job.resume()
                    continue
                job.close()
                if checks[1:]:  # after a fault on a GPU, every later call in that process fails
                    waiting.append(checks[1:])
