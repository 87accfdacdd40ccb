"""The tests, which PyTorch's device-type machinery makes for each entry and dtype."""

import unittest
from collections.abc import Sequence
from typing import Any

import torch
from torch.testing._internal.common_device_type import (
    OpDTypes,
    instantiate_device_type_tests,
    onlyCPU,
    ops,
)
from torch.testing._internal.common_utils import TestCase, noncontiguous_like, slowTest
from torch.testing._internal.opinfo.core import DecorateInfo
from torch.utils._pytree import tree_map_only

import torch_ort
from opinfo.comparison import assert_like_cpu, observe
from opinfo.expectations import KNOWN_CPU_FAILURES, KNOWN_FAILURES, KNOWN_GPU_FAILURES
from opinfo.samples import Call, Function, call_of, spread, tensors_in, with_gaps

# The samples on which the other forms of an op are tried, in dtypes other than float32.
FORM_SAMPLES = 4


def gradient_function(op: Any, sample: Any) -> Function:
    def gradients(*args: Any, **kwargs: Any) -> Sequence[Any]:
        inputs = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
        outputs = tensors_in(sample.output_process_fn_grad(op(*args, **kwargs)))
        outputs = [y for y in outputs if y.requires_grad]
        if not outputs or not inputs:
            return []
        seeded = torch.Generator().manual_seed(0)
        # These have few enough digits for every dtype to hold them exactly.
        weights = [torch.randint(-64, 65, y.shape, generator=seeded) / 32 for y in outputs]
        weights = [w.to(y.dtype).to(y.device) for w, y in zip(weights, outputs, strict=True)]
        return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)

    return gradients


def out_arguments(op: Any, call: Call) -> list[Any]:
    """One that must be resized, and one that is in use and has gaps."""
    observed = observe(op, op, call, "cpu")
    results = observed.results
    if not results or not all(isinstance(x, torch.Tensor) for x in results):
        return []
    if any(x.layout != torch.strided for x in results):
        return []
    template = results[0] if len(results) == 1 and not observed.is_sequence else tuple(results)
    makers = [lambda x: x.new_empty(0), lambda x: noncontiguous_like(x.new_ones(x.shape))]
    return [tree_map_only(torch.Tensor, make, template) for make in makers]


def has_sound_error_inputs(op: Any) -> bool:
    """PyTorch itself expects some entries to miss their errors, on every device."""
    excuses = [each for each in op.decorators if isinstance(each, DecorateInfo)]
    return op.error_inputs_func is not None and not any(
        each.test_name == "test_errors" and each.device_type in (None, "cpu") for each in excuses
    )


def make_tests(
    entries: Sequence[Any], dtypes: Sequence[torch.dtype], most_samples: int | None, extended: bool
) -> Any:
    """The test class for the "ort" device."""
    own = {"cpu": KNOWN_CPU_FAILURES, "cuda": KNOWN_GPU_FAILURES}
    failures = KNOWN_FAILURES + own.get(torch_ort.executor(0), [])
    for op in entries:
        op.decorators = tuple(each for each in op.decorators if each not in (onlyCPU, slowTest))
        for known in (known for known in failures if known.entry == op.full_name):
            listed = known.dtypes and [getattr(torch, name) for name in known.dtypes.split()]
            op.decorators += tuple(
                DecorateInfo(unittest.expectedFailure, "TestOpInfo", f"test_{name}", dtypes=listed)
                for name in known.tests.split()
            )

    def samples_of(
        op: Any, dtype: torch.dtype, most: int | None = None, **options: Any
    ) -> list[Any]:
        limits = [limit for limit in (most, most_samples) if limit is not None]
        inputs = op.reference_inputs if extended else op.sample_inputs
        return spread(inputs("cpu", dtype, **options), min(limits, default=None))

    class TestOpInfo(TestCase):
        call: Call | None = None
        used_float64 = False

        def describe_call(self) -> Any:
            def describe(x: Any) -> Any:
                return f"{x.dtype}{list(x.shape)}{x.stride() if x.layout == torch.strided else ''}"

            return tree_map_only(torch.Tensor, describe, self.call)

        def compare(
            self, op: Any, function: Function, call: Call, device: str, **options: Any
        ) -> None:
            self.call = call
            assert_like_cpu(self, op, function, call, device, **options)

        @ops(entries, allowed_dtypes=dtypes)
        def test_values(self, device: str, dtype: torch.dtype, op: Any) -> None:
            for sample in samples_of(op, dtype):
                self.compare(op, op, call_of(sample), device)

        @ops(entries, allowed_dtypes=dtypes)
        def test_forms(self, device: str, dtype: torch.dtype, op: Any) -> None:
            for sample in samples_of(op, dtype, None if dtype == torch.float32 else FORM_SAMPLES):
                args, kwargs = call = call_of(sample)
                self.compare(op, op, with_gaps(call), device)
                if op.inplace_variant is not None and isinstance(sample.input, torch.Tensor):
                    self.compare(op, op.inplace_variant, call, device)
                for out in out_arguments(op, call) if op.supports_out else []:
                    self.compare(op, op, (args, {**kwargs, "out": out}), device)

        @ops(
            entries,
            dtypes=OpDTypes.supported_backward,
            allowed_dtypes=[*{torch.float32} & {*dtypes}],
        )
        def test_gradients(self, device: str, dtype: torch.dtype, op: Any) -> None:
            for sample in samples_of(op, dtype, requires_grad=True):
                function = gradient_function(op, sample)
                self.compare(op, function, call_of(sample), device, check_layout=False)

        # Error inputs choose their own dtypes. With these two, every entry has its turn.
        @ops(entries, allowed_dtypes=[*{torch.float32, torch.int64} & {*dtypes}])
        def test_errors(self, device: str, dtype: torch.dtype, op: Any) -> None:
            if not has_sound_error_inputs(op):
                self.skipTest("it has no error inputs")
            # Asked for the CPU, some would name errors that every accelerator finds only later.
            for bad in op.error_inputs(device):
                args, kwargs = self.call = call_of(bad.sample_input)
                with self.assertRaisesRegex(bad.error_type, bad.error_regex):
                    returned = op(*args, **kwargs)
                    if returned is NotImplemented:  # how a reflected operator refuses
                        raise TypeError
                    for result in tensors_in(returned):
                        result.cpu()

    scope = {"TestOpInfo": TestOpInfo}
    instantiate_device_type_tests(TestOpInfo, scope, only_for="ort")
    return scope["TestOpInfoORT"]
