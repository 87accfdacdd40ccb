"""tools/upstream-tests, on a checkout that has one made-up file."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILE = """
import os
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase

class TestKinds(TestCase):
    def test_crashes(self, device):
        if device != "cpu":
            os.abort()

    def test_fails(self, device):
        self.assertEqual(device, "cpu")

    def test_fails_everywhere(self, device):
        self.fail()

    def test_flatten(self, device):
        pass

    def test_passes(self, device):
        pass

instantiate_device_type_tests(TestKinds, globals())
"""


def test_only_the_devices_own_failures_count_and_listed_ones_must_fail(tmp_path):
    (tmp_path / "test").mkdir()
    (tmp_path / "test/test_view_ops.py").write_text(FILE)
    rows = tmp_path / "rows.jsonl"
    options = ["--source", tmp_path, "--file", "test_view_ops", "--processes", "1", "--jsonl", rows]
    environment = {
        "PYTHONPATH": f"{ROOT}:{ROOT / 'tools'}",
        "TORCH_TEST_DEVICES": str(ROOT / "torch_ort/device_plugin.py"),
        "PYTORCH_TESTING_DEVICE_ONLY_FOR": "ort,cpu",
    }
    result = subprocess.run(
        [sys.executable, "-m", "upstream", *options],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    outcomes = map(json.loads, rows.read_text().splitlines())
    assert {each["test"]["method"]: each["status"] for each in outcomes} == {
        "test_crashes_ort": "failed",
        "test_fails_ort": "failed",
        "test_fails_everywhere_ort": "fails on the CPU too",
        "test_flatten_ort": "passed",
        "test_passes_ort": "passed",
    }
    assert result.returncode == 1
    assert "test_flatten_ort passed, although it is listed" in result.stdout
