"""A generator that runs in a process of its own, so that a crash or a hang costs little."""

import contextlib
import faulthandler
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

CACHES = "TORCH_ORT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
# Left to itself, glibc moves these with what a process has freed, and eager PyTorch then takes up
# to three times as long in one process as in another, for its page faults.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
# By default, these peers send usage reports to their makers.
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}
# A job ends by being killed, so the lock of a library's progress bar would be reported as leaked.
NO_LEAK_WARNING = {"PYTHONWARNINGS": "ignore:resource_tracker"}
LOG_TAIL = 6000  # characters


class Failure(Exception):
    def __init__(self, how: str, log: str) -> None:
        super().__init__(how, log)
        self.how, self.log = how, log

    def describe(self) -> str:
        """Its last line is the cause, if the process told one."""
        return self.log if self.how == "failed" else f"{self.log}\nIts process {self.how}."


def signal_family(pid: int, action: Callable[[psutil.Process], None]) -> None:
    """Acts on a process and on all that descend from it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)


def _serve(
    work: Callable[[], Iterator[Any]], connection: Connection, folder: Path, cold: bool
) -> None:
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable()
    os.chdir(folder)
    if cold:
        os.environ.update({name: str(folder / name) for name in CACHES})
    for message in work():
        connection.send(message)
        connection.recv()
    connection.send(StopIteration)


class Job:
    """It runs up to its first `yield` at once, in an empty folder, and with `cold` empty caches."""

    _context: Any = multiprocessing.get_context("spawn")

    @classmethod
    def share_imports(cls, modules: Sequence[str]) -> None:
        """From now on, jobs are forked from a process that has only imported these modules.

        That saves each job several seconds. It is not for a GPU: CUDA does not survive a fork.
        """
        cls._context = multiprocessing.get_context("forkserver")
        cls._context.set_forkserver_preload(list(modules))

    def __init__(self, work: Callable[[], Iterator[Any]], cold: bool = False) -> None:
        self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.folder = Path(self._temporary.name)
        (self.folder / "log").touch()
        self.connection, far_end = multiprocessing.Pipe()
        arguments = work, far_end, self.folder, cold
        self._process = self._context.Process(target=_serve, args=arguments)
        with mock.patch.dict(os.environ, STEADY_MALLOC | NO_TELEMETRY | NO_LEAK_WARNING):
            self._process.start()
        far_end.close()

    def receive(self, seconds: float) -> Any:
        """What it yields next, or StopIteration. It then waits for `resume`."""
        if not self.connection.poll(seconds):
            raise self.failure("timed out")
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(seconds)
            raise self.failure("failed") from None

    def resume(self) -> None:
        with contextlib.suppress(ConnectionError):  # the next `receive` reports it
            self.connection.send(None)

    def failure(self, how: str) -> Failure:
        log = (self.folder / "log").read_text(encoding="utf-8", errors="replace")[-LOG_TAIL:]
        status = self._process.exitcode
        return Failure(how, log if status in (None, 1) else f"{log}It ended with status {status}.")

    def signal(self, action: Callable[[psutil.Process], None]) -> None:
        if self._process.pid is not None and self._process.is_alive():
            signal_family(self._process.pid, action)

    def close(self) -> None:
        self.signal(psutil.Process.kill)
        self._process.join()
        self._temporary.cleanup()
