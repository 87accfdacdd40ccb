"""`python -m torch_ort` checks the installation, and `run` profiles a script."""

import argparse
import importlib.metadata
import os
import platform
import sys
import types
from pathlib import Path

import torch

import torch_ort
from torch_ort._diagnostics.profile import profile
from torch_ort._diagnostics.report import describe_profile, describe_tally
from torch_ort._native import ops


def try_executor(index: int, name: str) -> str | None:
    """Why a small network does not give PyTorch's answer there, if it does not."""
    layers = torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16)
    model, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(4, 8)
    expected = model(x)
    try:
        torch_ort.set_device(index, name)
        device = torch_ort.device(index)
        torch.testing.assert_close(model.to(device)(x.to(device)).cpu(), expected)
    except (AssertionError, RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0]
    return None


def check_installation() -> bool:
    """Prints what it finds, and returns whether the default executor works."""
    print(f"Python {platform.python_version()}")
    for package in "torch-ort-device", "torch", "onnx", "onnxruntime":
        print(package, importlib.metadata.version(package))
    print(f"kernel cache: {ops.cache_dir() or 'none'}")
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    default = os.environ.get("TORCH_ORT_EXECUTOR") or usual
    # The index of a device on "cuda" is that of its GPU, so it comes first.
    names = dict.fromkeys(["cuda", "cpu", "CPUExecutionProvider", "cuda-host", default])
    failures = {name: try_executor(index, name) for index, name in enumerate(names)}
    for name, failure in failures.items():
        role = " (the default)" if name == default else ""
        print(f"{name}{role}: {'works' if failure is None else f'cannot be used: {failure}'}")
    return failures[default] is None


def run_script(script: str, arguments: list[str], most_lines: int) -> None:
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    # Unlike runpy's, this module is still `__main__` for threads and exit handlers.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = script
    ops.start_tally()
    try:
        with profile() as times:
            exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))
    finally:
        sections = describe_profile(times, most_lines), describe_tally(ops.tally(), most_lines)
        print(*sections, sep="\n\n", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m torch_ort", description="Prints versions, and checks each executor."
    )
    summary = "runs a script, and then prints its time, fallbacks, new plans and cuts by line"
    run = parser.add_subparsers(dest="command").add_parser("run", help=summary, description=summary)
    run.add_argument("--lines", type=int, default=8, help="how many to list (default: 8)")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if given.command is None:
        sys.exit(0 if check_installation() else 1)
    if given.lines < 1:
        run.error("--lines must be at least 1")
    if not Path(given.script).is_file():
        run.error(f"there is no file '{given.script}'")
    # The parser would drop a `--` from the script's own arguments.
    run_script(given.script, sys.argv[sys.argv.index(given.script, 2) + 1 :], given.lines)


if __name__ == "__main__":
    main()
