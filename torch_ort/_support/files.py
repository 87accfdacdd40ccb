"""Replaces files so that a write that fails or is killed leaves the old one as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from torch_ort._native import classes

FilePath = str | os.PathLike[str]


def raise_errno(code: int, path: FilePath) -> None:
    if code:
        raise OSError(code, os.strerror(code), os.fspath(path))


def checked_path(path: FilePath) -> str:
    """C++ refuses such a path too, but PyTorch turns its error into a RuntimeError."""
    if "\0" in (text := os.fspath(path)):
        raise ValueError(f"the path {text!r} has an embedded null byte")
    return text


@contextlib.contextmanager
def _replacement(path: FilePath, commits: bool) -> Iterator[Path]:
    replacement = classes.Replacement()
    try:
        raise_errno(replacement.begin(checked_path(path)), path)
        yield Path(replacement.draft())
        if commits:
            raise_errno(replacement.commit(), path)
    finally:
        replacement.discard()


def replacing(path: FilePath) -> contextlib.AbstractContextManager[Path]:
    """Yields an empty draft, which takes the path's place if the block ends without an error."""
    return _replacement(path, commits=True)


def locked(path: FilePath) -> contextlib.AbstractContextManager[Path]:
    """Waits for any other replacement of this path, and removes a draft that a killed one left."""
    return _replacement(path, commits=False)


def replace_file(path: FilePath, data: bytes) -> None:
    """A pipe or a device is written to as it is."""
    is_special = Path(checked_path(path)).exists() and not Path(path).is_file()
    with contextlib.nullcontext(Path(path)) if is_special else replacing(path) as draft:
        draft.write_bytes(data)
