"""Runs ONNX's own node tests through torch_ort.load_onnx, and prints the table.

The exit status is 1 if a test is misread or breaks, or if a whole run has under 90% right.
"""

import argparse
import collections
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from torch.utils._pytree import tree_map_only

import torch_ort
from torch_ort._onnx import dtypes

VERDICTS = "right", "rounded", "random", "disputed", "refused", "broken", "misread"
DENSE, OTHER = "dense numeric tensors", "strings, sequences, optionals"
LEAST_SHARE = 0.9
ROUNDING_ULPS = 2
# The starts of the names of tests whose answers ONNX Runtime does not give.
DISPUTED = ("test_averagepool_3d_dilations_large",)


@dataclass(frozen=True)
class Outcome:
    verdict: str
    cause: str = ""
    fallbacks: tuple[str, ...] = ()


def all_cases() -> list[TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(), key=lambda case: case.name)


def group_of(case: TestCase) -> str:
    assert case.model is not None
    types = [
        x.type.tensor_type.elem_type for x in (*case.model.graph.input, *case.model.graph.output)
    ]
    return OTHER if {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING} & set(types) else DENSE


def _arrays(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_arrays(each) for each in x]
    if isinstance(x, onnx.TensorProto):
        return numpy_helper.to_array(x)
    return x if x is None else np.asarray(x)


def _is_random(case: TestCase) -> bool:
    """Those tests expect the draws of NumPy's generator, which the standard does not ask for."""
    draws = "test_bernoulli", "test_training_dropout"
    return case.name.startswith(draws) and "zero_ratio" not in case.name


def _compare(actual: Any, expected: Any, case: TestCase, ulps: int) -> None:
    """`ulps` widens the test's tolerance, by units in the last place of the largest result."""
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected), f"got {type(actual)}"
        for pair in zip(actual or (), expected or (), strict=True):
            _compare(*pair, case, ulps)
        return
    wanted, actual = dtypes.from_array(expected), actual.detach().cpu()
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), (
        f"got {actual.dtype} {list(actual.shape)}, for {wanted.dtype} {list(wanted.shape)}"
    )
    if _is_random(case):
        return
    if not wanted.is_floating_point():
        np.testing.assert_array_equal(actual.numpy(), wanted.numpy())
        return
    # As in ONNX's own runner, bfloat16 may be off by two units in the last place.
    rtol = max(case.rtol, 2**-6) if wanted.dtype == torch.bfloat16 else case.rtol
    found, exact = actual.double().numpy(), wanted.double().numpy()
    unit = np.abs(exact[np.isfinite(exact)]).max(initial=0) * torch.finfo(wanted.dtype).eps
    np.testing.assert_allclose(found, exact, rtol, case.atol + ulps * unit * (wanted.itemsize > 1))


def _with_a_sessions_answers(case: TestCase) -> TestCase | None:
    assert case.model is not None and case.data_sets is not None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    names = [x.name for x in case.model.graph.input]
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        feeds = [dict(zip(names, _arrays(x), strict=True)) for x, _ in case.data_sets]
        return replace(case, data_sets=[([*x.values()], session.run(None, x)) for x in feeds])
    except Exception:  # its errors have no class in common
        return None


def judge(case: TestCase, device: str | torch.device = "cpu") -> Outcome:
    """A test in `DISPUTED` is judged by ONNX Runtime's answers, if it fails by its own."""
    outcome = _judge(case, device)
    if outcome.verdict == "misread" and case.name.startswith(DISPUTED):
        theirs = _with_a_sessions_answers(case)
        if theirs is not None and _judge(theirs, device).verdict == "right":
            return replace(outcome, verdict="disputed")
    return outcome


def _judge(case: TestCase, device: str | torch.device) -> Outcome:
    assert case.model is not None and case.data_sets is not None
    torch_ort.reset_stats()
    verdict, cause = "random" if _is_random(case) else "right", ""
    try:
        model = torch_ort.load_onnx(case.model).to(device)
        for inputs, outputs in [*case.data_sets] * 3:  # a third call replays the second
            tensors = tree_map_only(np.ndarray, dtypes.from_array, _arrays(inputs))
            with torch.no_grad():
                results = model(*tree_map_only(torch.Tensor, lambda x: x.to(device), tensors))
            results = list(results) if isinstance(results, tuple) else [results]
            _compare(results, _arrays(outputs), case, ROUNDING_ULPS)
            try:
                _compare(results, _arrays(outputs), case, 0)
            except AssertionError as error:
                verdict, cause = "rounded", " ".join(str(error).split())
    except NotImplementedError as error:
        return Outcome("refused", str(error))
    except AssertionError as error:
        return Outcome("misread", " ".join(str(error).split()))
    except Exception as error:
        return Outcome("broken", repr(error))
    return Outcome(verdict, cause, tuple(torch_ort.stats()["fallbacks"]))


def _print_row(*cells: object) -> None:
    print("|", " | ".join(f"{x:,}" if isinstance(x, int) else str(x) for x in cells), "|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", nargs="+", default=["cpu", "ort"], help="cpu, cuda or ort")
    parser.add_argument("--only", default="", help="the tests that have this in their names")
    parser.add_argument("--causes", action="store_true", help="list all that are not right")
    options = parser.parse_args()
    if any(name.startswith("ort") for name in options.device):
        torch_ort.device()
    warnings.filterwarnings("ignore", "torch_ort: .* has no lowering")
    cases, remarks, is_good = [x for x in all_cases() if options.only in x.name], [], True

    print(f"onnx {onnx.__version__}, PyTorch {torch.__version__}\n")
    _print_row("tests on", "device", "tests", *VERDICTS, "right by a fallback", "share right")
    _print_row(*["---"] * (len(VERDICTS) + 5))
    for group in (DENSE, OTHER):
        for device in options.device:
            outcomes = {x.name: judge(x, device) for x in cases if group_of(x) == group}
            counts = collections.Counter(x.verdict for x in outcomes.values())
            share = counts["right"] / max(len(outcomes), 1)
            fallbacks = sum(bool(x.fallbacks) and x.verdict == "right" for x in outcomes.values())
            numbers = [counts[verdict] for verdict in VERDICTS]
            _print_row(group, device, len(outcomes), *numbers, fallbacks, f"{share:.1%}")
            shown = VERDICTS[1 if options.causes else -2 :]
            remarks += [
                f"{name} on {device} is {x.verdict}: {x.cause:.300}"
                for name, x in outcomes.items()
                if x.verdict in shown
            ]
            is_good &= counts["broken"] + counts["misread"] == 0
            is_good &= group != DENSE or bool(options.only) or share >= LEAST_SHARE
    print("", *remarks, sep="\n")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
