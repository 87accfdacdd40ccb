"""Files that are slow to make, such as converted models, kept between runs."""

import fcntl
import hashlib
import inspect
import tempfile
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parents[2] / "build" / "benchmark"


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def cached(
    name: str, write: Callable[[Path], object], packages: Iterable[str], *inputs: object
) -> Path:
    """The file that `write` makes at the path that it is given, with any others beside it.

    It is made again if the source of `write`'s module, a package's version or an input changes.
    """
    source = Path(inspect.getfile(write)).read_text(encoding="utf-8")
    key = repr([name, source, [version(each) for each in packages], *map(str, inputs)])
    folder = FOLDER / hashlib.sha256(key.encode()).hexdigest()[:20]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # contenders that warm up together want the same file
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=FOLDER) as temporary:
                unfinished = Path(temporary) / "unfinished"
                unfinished.mkdir()
                write(unfinished / name)
                unfinished.rename(folder)
    return folder / name
