"""Worker processes that are replaced when a task kills them."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

SECONDS_PER_TASK = 900


def serve(run: Callable[[Task], Result], connection: Connection) -> None:
    while True:
        connection.send(run(connection.recv()))


class Worker(Generic[Task, Result]):
    def __init__(self, run: Callable[[Task], Result]) -> None:
        self.connection, far_end = multiprocessing.Pipe()
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=serve, args=(run, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def begin(self, task: Task, seconds: float) -> None:
        self.task, self.deadline = task, time.monotonic() + seconds
        self.connection.send(task)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run_all(
    run: Callable[[Task], Result],
    tasks: Sequence[Task],
    processes: int,
    on_crash: Callable[[Task, str], Result],
    seconds: float = SECONDS_PER_TASK,
) -> Iterator[Result]:
    """Yields each task's result as it arrives."""
    waiting = list(reversed(tasks))
    busy: dict[object, Worker[Task, Result]] = {}

    def assign(worker: Worker[Task, Result]) -> None:
        worker.begin(waiting.pop(), seconds)
        busy[worker.connection] = worker

    while waiting or busy:
        while waiting and len(busy) < processes:
            assign(Worker(run))
        for worker in busy.values():
            if time.monotonic() > worker.deadline:
                worker.stop()
        for ready in wait([worker.connection for worker in busy.values()], timeout=1):
            worker = busy.pop(ready)
            try:
                yield worker.connection.recv()
            except EOFError:
                worker.process.join()
                late = time.monotonic() > worker.deadline
                how = "timed out" if late else f"ended with status {worker.process.exitcode}"
                yield on_crash(worker.task, f"its process {how}")
                continue
            if waiting:
                assign(worker)
            else:
                worker.stop()
