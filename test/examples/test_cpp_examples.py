"""The programs in examples/cpp are built as a user would, and serve what Python has trained."""

import re
import subprocess
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import torch_ort

pytestmark = pytest.mark.xdist_group("cpp_examples")

ROOT = Path(__file__).parents[2]
POINTS = torch.tensor([[0, 0], [0.5, -0.5], [-0.7, 0.7], [1, 1], [-2, 0.1]])
LINES = "".join(f"{x} {y}\n" for x, y in POINTS.tolist())


def build(source, folder, *options):
    subprocess.run(["cmake", "-S", ROOT / source, "-B", folder, "-GNinja", *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)


def output_of(*command):
    return subprocess.check_output(command, input=LINES, text=True)


def error_of(*command, lines=LINES):
    result = subprocess.run(command, input=lines, text=True, capture_output=True, check=False)
    assert result.returncode == 1
    return result.stderr


def chances_in(printed):
    return torch.tensor([float(line.split()[-1]) for line in printed.splitlines()])


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    build("examples/cpp", folder, f"-DCMAKE_PREFIX_PATH={torch_ort.cmake_prefix_path}")
    return folder / "classifier"


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Built from the headers that torch_ort was built with, and the library in the wheel."""
    folder = tmp_path_factory.mktemp("serve")
    settings = (ROOT / "build/CMakeCache.txt").read_text("utf-8")
    [headers] = re.findall("^ONNXRUNTIME_INCLUDE_DIR:.*", settings, re.M)
    [library] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    link = folder / "libonnxruntime.so.1"  # the name that the loader looks for
    link.symlink_to(library)
    build("examples/cpp/serve", folder, f"-D{headers}", f"-DONNXRUNTIME_LIBRARY={link}")
    return folder / "serve"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder that the manual's script writes its files in, and its model's logits."""
    folder, names = tmp_path_factory.mktemp("trained"), {}
    page = (ROOT / "docs/cpp.md").read_text("utf-8")
    [script] = re.findall(r"```python\n(.*?)```", page, re.S)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(script, names)
    return folder, names["model"](POINTS.to("ort")).detach().cpu()


def test_a_libtorch_program_trains_and_runs_a_network(classifier, tmp_path):
    assert output_of(classifier, "train", tmp_path / "circle.ckpt").endswith("with 0 fallbacks\n")
    chances = chances_in(output_of(classifier, "run", tmp_path / "circle.ckpt"))
    assert chances[:2].min() > 0.9 and chances[3:].max() < 0.1


def test_a_libtorch_program_runs_a_checkpoint_from_python(classifier, trained):
    folder, logits = trained
    chances = chances_in(output_of(classifier, "run", folder / "circle.ckpt"))
    assert_close(chances, logits.softmax(1)[:, 1])
    assert "two numbers" in error_of(classifier, "run", folder / "circle.ckpt", lines="1 x\n")
    assert "circle.onnx" in error_of(classifier, "run", folder / "circle.onnx")


def test_a_session_in_cpp_serves_an_exported_file(serve, trained):
    folder, logits = trained
    rows = output_of(serve, folder / "circle.onnx").splitlines()
    actual = torch.tensor([[float(x) for x in row.split()] for row in rows])
    assert_close(actual, logits, rtol=1e-5, atol=1e-4)  # six digits are printed
    assert "Not a row of numbers" in error_of(serve, folder / "circle.onnx", lines="1 x\n")
    assert "Expected: 2" in error_of(serve, folder / "circle.onnx", lines="1 2 3\n")
