"""The cpu executor as a whole: its instruction sets, and its profile."""

import json
from pathlib import Path

import pytest
import torch
from support import run_python

import torch_ort

SETS = ["DEFAULT", "AVX2", "AVX512"]


@pytest.mark.parametrize("name", SETS[: SETS.index(torch.backends.cpu.get_cpu_capability())])
def test_the_older_instruction_sets(name):
    files = [str(Path(__file__).with_name(each)) for each in ("test_tiles.py", "test_calls.py")]
    program = f"""
        import pytest, torch
        assert torch.backends.cpu.get_cpu_capability() == {name!r}
        raise SystemExit(pytest.main([*{files!r}, "-q", "-k", "two_threads"]))
    """
    assert " passed" in run_python(program, ATEN_CPU_CAPABILITY=name.lower())


def test_a_profile_has_every_step_of_every_run(tmp_path):
    program = """
        import torch, torch_ort.eager
        x = torch.rand(9, 9).to("ort")
        for _ in range(2):
            (x @ x).sum().item()
    """
    run_python(program, TORCH_ORT_EXECUTOR="cpu", TORCH_ORT_PROFILE_DIR=str(tmp_path))
    [trace] = tmp_path.iterdir()
    events = json.loads(trace.read_text(encoding="utf-8"))
    assert [event["args"]["op_name"] for event in events] == ["MatMul", "Reduction"] * 2


def test_it_takes_no_options():
    with pytest.raises(ValueError, match="has no option 'ops'; it takes none"):
        torch_ort.set_device(5, "cpu", {"ops": "standard"})
