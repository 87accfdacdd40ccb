import pytest
from support import count, edge_cases, to_cpu
from torch.testing import assert_close


@pytest.mark.parametrize("case", edge_cases.CASES, ids=lambda case: case.__name__)
def test_agrees_with_cpu(any_device, case):
    assert_close(to_cpu(case(any_device)), to_cpu(case("cpu")), equal_nan=True)
    assert count("fallbacks") == {}
