"""What the test files of PyTorch 2.6 import from its testing package, and later ones lack."""

import functools

import torch
from torch.testing._internal import common_cuda, common_mkldnn, common_nn


@functools.cache
def restore_old_names() -> None:
    vars(common_cuda).setdefault(
        "tf32_is_not_fp32", lambda: torch.cuda.is_available() and torch.cuda.is_tf32_supported()
    )
    vars(common_mkldnn).setdefault("bf32_on_and_off", common_mkldnn.reduced_f32_on_and_off)
    vars(common_nn).setdefault("new_module_tests", common_nn.get_new_module_tests())
