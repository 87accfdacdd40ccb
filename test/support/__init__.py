import os
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ort


def count(name):
    return torch_ort.stats()[name]


def copy_to(device, tree):
    """Copies each tensor with its whole storage, so that strides and offsets stay."""

    def copy(x):
        whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
        moved = whole.to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())
        return moved.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, tree)


def to_cpu(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), tree)


def meaningful_strides(tree):
    return [
        [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
        for x in tree_leaves(tree)
        if isinstance(x, torch.Tensor) and x.numel() > 0
    ]


def assert_lowered_like_cpu(device, function, *arguments, **tolerances):
    """The same values, dtypes and strides as on the CPU, with no fallback."""
    expected = function(*copy_to("cpu", arguments))
    actual = function(*copy_to(device, arguments))
    assert_close(to_cpu(actual), to_cpu(expected), equal_nan=True, **tolerances)
    assert meaningful_strides(actual) == meaningful_strides(expected)
    assert count("fallbacks") == {}


def assert_raises_like_cpu(device, function, *arguments):
    """PyTorch's exception and message, at the call.

    On a GPU they may be CUDA's, since a call that no rule takes goes to PyTorch's kernel there.
    """

    def error_on(where):
        with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as raised:
            function(*copy_to(where, arguments))
        return raised.type, str(raised.value)

    actual = error_on(device)
    assert actual == error_on("cpu") or actual == error_on(
        torch.ops.torch_ort.memory_device(device.index)
    )


def run_python(program, **environment):
    """Runs a program in a process of its own, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
