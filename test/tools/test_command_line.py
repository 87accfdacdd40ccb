import os
import subprocess
import sys

import pytest
import torch

SCRIPT = """\
import sys
import torch
import torch_ort.eager
from beside import STEPS

x = torch.ones(3, 3, device="ort")
for _ in range(STEPS):
    (x * 2).sum().item()
torch.linalg.matrix_exp(x)
print(__name__, sys.argv[1:])
sys.exit(3)
"""


def torch_ort(*arguments, **environment):
    command = [sys.executable, "-m", "torch_ort", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_it_checks_each_executor(tmp_path):
    done = torch_ort(TORCH_ORT_CACHE_DIR=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    lines = done.stdout.splitlines()
    assert done.returncode == 0
    assert {f"torch {torch.__version__.partition('+')[0]}", f"kernel cache: {tmp_path}"} <= {
        line.partition("+")[0] for line in lines
    }
    assert lines[-3:] == [
        "cpu (the default): works",
        "CPUExecutionProvider: works",
        "cuda-host: works",
    ]
    assert lines[-4].startswith("cuda: cannot be used: the executor 'cuda' needs GPU 0")


def test_it_fails_if_the_default_executor_does():
    done = torch_ort(TORCH_ORT_EXECUTOR="cuda", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "cuda (the default): cannot be used" in done.stdout


@pytest.mark.parametrize("arguments", [[], ["--help", "run"], ["--", "a", "--"]])
def test_a_script_runs_unchanged_and_is_explained_by_line(arguments, tmp_path):
    script = tmp_path / "my script.py"
    script.write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("STEPS = 5")
    done = torch_ort("run", script, *arguments)
    assert (done.returncode, done.stdout) == (3, f"__main__ {arguments}\n")
    report = done.stderr[done.stderr.index("Fallbacks: 1") :]
    fallbacks, plans = report.split("New plans: ")
    plans, cuts = plans.split("Cuts: ")
    assert f"1  {script}:9: aten::linalg_matrix_exp" in fallbacks
    assert f"{script}:8: lowered and compiled, since this sequence of ops is new" in plans
    assert cuts.splitlines()[1].startswith(f"       5  {script}:8: ")


def test_a_script_is_still_the_main_module_at_exit(tmp_path):
    script = tmp_path / "saves.py"
    script.write_text(
        "import atexit, pickle\n"
        "class State: ...\n"
        "atexit.register(lambda: print(pickle.loads(pickle.dumps(State)) is State))"
    )
    assert torch_ort("run", script).stdout == "True\n"


def test_a_missing_script_is_named():
    done = torch_ort("run", "absent.py")
    assert done.returncode == 2 and "there is no file 'absent.py'" in done.stderr
