"""The uses of a storage that would follow its address, which on the device leads to no memory."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing import reductions

from torch_ort._support.patching import around


def _byteswap(byteswap: Any, storage: UntypedStorage, /, dtype: torch.dtype) -> None:
    if storage.device.type != "ort":
        return byteswap(storage, dtype)  # type: ignore[no-any-return]
    swapped = storage.cpu()
    byteswap(swapped, dtype)
    storage.copy_(swapped)
    return None


def _share_memory(share: Any, storage: UntypedStorage, /, **keywords: Any) -> Any:
    if storage.device.type == "ort":
        raise RuntimeError("the memory of an ort tensor cannot be shared with another process")
    return share(storage, **keywords)


def _claim_and_upload(claim: Callable[[], None], storage: UntypedStorage, device: str) -> Any:
    claim()
    return storage.to(device=torch.device(device))


def _reduce_storage(claim: Callable[[], None], storage: UntypedStorage) -> Any:
    """Another process gets a copy, on its own device."""
    if storage.device.type != "ort":
        return reductions.reduce_storage(storage)
    return _claim_and_upload, (claim, storage.cpu(), str(storage.device))


def register(claim: Callable[[], None]) -> None:
    """A process that receives a storage of the device calls `claim` first."""
    around(UntypedStorage, "byteswap")(_byteswap)
    around(UntypedStorage, "share_memory_")(_share_memory)
    ForkingPickler.register(UntypedStorage, functools.partial(_reduce_storage, claim))
