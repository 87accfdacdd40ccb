"""A sample of ONNX's own node tests. `tools/onnx-node-tests` runs them all."""

import collections
import copy

import pytest
from scripts.onnx_node_tests import DENSE, LEAST_SHARE, all_cases, group_of, judge
from support.loading import ORT

pytestmark = pytest.mark.xdist_group("node tests")
# In the names of tests for which the device has no lowering: of a cast, or of the op.
FALLING_BACK = "uint16", "uint32", "uint64", "fnuz", "e8m0", "_det", "dft", "stft", "double", "pow_"


@pytest.fixture(scope="module")
def cases():
    return all_cases()


def faults(outcomes):
    return {name: x.cause for name, x in outcomes.items() if x.verdict in ("broken", "misread")}


def test_on_the_cpu_nine_in_ten_are_right_and_none_is_misread(cases):
    outcomes = {case.name: judge(case) for case in cases}
    assert faults(outcomes) == {}
    verdicts = collections.Counter(outcomes[x.name].verdict for x in cases if group_of(x) == DENSE)
    assert verdicts["right"] >= LEAST_SHARE * verdicts.total()


def test_on_the_device_they_are_lowered(cases):
    outcomes = {case.name: judge(case, ORT) for case in cases[::7]}
    assert faults(outcomes) == {}
    fell_back = [name for name, x in outcomes.items() if x.fallbacks]
    assert [name for name in fell_back if not any(x in name.lower() for x in FALLING_BACK)] == []
    assert sum(x.verdict == "right" for x in outcomes.values()) >= LEAST_SHARE * len(outcomes)


def test_a_wrong_answer_is_called_misread(cases):
    [case] = [copy.deepcopy(x) for x in cases if x.name == "test_add"]
    case.data_sets[0][1][0][0, 0, 0] += 0.01
    assert judge(case).verdict == "misread"
