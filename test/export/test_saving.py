"""At every instant of a save, the path loads as the old model or as the new one."""

import contextlib
import itertools
import os
import shutil
import signal
import stat
import sys

import pytest
import torch
from torch import nn

import torch_ort
from torch_ort._writing import model as written
from torch_ort.training import checkpoint

X = torch.linspace(-1, 1, 64)[None]


def answer(path):
    return torch_ort.load_onnx(path)(X).detach()


@pytest.fixture
def old_and_new(path):
    """A model with external data is at the path. Returns its answer, and a changed model."""
    torch_ort.export(nn.Linear(64, 64), (X,), path, external_data=True)
    model = torch_ort.load_onnx(path).requires_grad_(False)
    for weight in model.parameters():
        weight.add_(1)
    return answer(path), model


def at_each_line(action):
    """A trace function that calls `action` before each line of the code that saves."""
    files = written.__file__, torch_ort._support.files.__file__

    def trace(frame, event, _argument):
        if event == "line":
            action()
        return trace if frame.f_code.co_filename in files else None

    return trace


def save(model, path, trace):
    sys.settrace(trace)
    try:
        model.save_onnx(path, external_data=True)
    finally:
        sys.settrace(None)


def test_a_kill_at_any_line_leaves_a_model_and_the_next_save_tidies(
    path, old_and_new, tmp_path_factory
):
    (old, model), states = old_and_new, {}

    def photograph():
        state = tuple((x.name, x.read_bytes()) for x in sorted(path.parent.iterdir()))
        if state not in states:
            states[state] = shutil.copytree(path.parent, tmp_path_factory.mktemp("killed") / "copy")

    save(model, path, at_each_line(photograph))
    assert len(states) > 8
    for folder in states.values():
        left = folder / path.name
        assert answer(left).equal(old) or answer(left).equal(model(X))
        model.save_onnx(left, external_data=True)
        assert sorted(os.listdir(folder)) == ["model.onnx", "model.onnx.data"]  # noqa: PTH208
        assert answer(left).equal(model(X))


def test_ctrl_c_at_any_line_leaves_a_model(path, old_and_new):
    old, model = old_and_new
    for line in itertools.count():
        lines = itertools.count()

        def interrupt(line=line, lines=lines):
            if next(lines) == 5 * line:
                signal.default_int_handler(signal.SIGINT, None)

        with contextlib.suppress(KeyboardInterrupt):
            save(model, path, at_each_line(interrupt))
            break
        assert answer(path).equal(old) or answer(path).equal(model(X))
    assert line > 8 and answer(path).equal(model(X))


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_a_link_is_saved_through(tmp_path, external_data, exists):
    layer, link, target = nn.Linear(64, 64), tmp_path / "latest.onnx", tmp_path / "v1/model.onnx"
    target.parent.mkdir()
    if exists:
        torch_ort.export(nn.Linear(64, 64), (X,), target, external_data=True)
    link.symlink_to("v1/model.onnx")
    torch_ort.export(layer, (X,), link, external_data=external_data)
    assert link.is_symlink()
    for each in link, target:
        torch.testing.assert_close(answer(each), layer(X).detach())


def test_private_files_stay_private(path, old_and_new):
    for each in path.parent.iterdir():
        each.chmod(0o600)

    def check():
        files = [x for x in path.parent.iterdir() if x.stat().st_size]
        assert {stat.S_IMODE(x.stat().st_mode) for x in files} == {0o600}

    save(old_and_new[1], path, at_each_line(check))
    check()


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch_ort.export(torch.neg, (X,), path),
        lambda path: torch_ort.export(torch.neg, (X,), path, external_data=True),
        lambda path: checkpoint.write(path, checkpoint.Contents()),
    ],
)
def test_a_path_with_a_nul_is_refused(path, write):
    path.write_bytes(b"mine")
    with pytest.raises(ValueError, match="null byte"):
        write(f"{path}\0.bin")
    assert (path.read_bytes(), [*path.parent.iterdir()]) == (b"mine", [path])
