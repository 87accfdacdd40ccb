"""Which tests to run, in a form that each worker can make them from."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from opinfo.cases import make_tests
from torch.testing._internal.common_methods_invocations import op_db

import torch_ort


@dataclass(frozen=True)
class Selection:
    entries: frozenset[str]
    dtypes: tuple[str, ...]
    executor: str
    most_samples: int | None
    extended: bool


@functools.cache
def load_tests(selection: Selection) -> Any:
    """Binds the device, and returns the test class."""
    options = {"nvrtc": "sm_90"} if selection.executor == "cuda-host" else {}
    torch.set_num_threads(1)
    torch_ort.set_device(0, selection.executor, options)
    entries = [op for op in op_db if op.full_name in selection.entries]
    dtypes = [getattr(torch, name) for name in selection.dtypes]
    return make_tests(entries, dtypes, selection.most_samples, selection.extended)
