"""A patch of another library fails loudly when its target has changed."""

import sys
import types

import pytest

from torch_ort._support.patching import after_import, around


def doubling(old, value, scale=1):
    return 2 * old(value, scale)


def library_with(**functions):
    library = types.ModuleType("library")
    vars(library).update(functions)
    return library


def test_a_patch_gets_the_old_function():
    library = library_with(compute=lambda value, scale=1: value * scale)
    around(library, "compute")(doubling)
    assert library.compute(3, scale=5) == 30


def test_a_missing_target_is_named():
    with pytest.raises(RuntimeError, match="`compute` of library, which is missing"):
        around(library_with(), "compute")(doubling)


@pytest.mark.parametrize(
    "changed", [lambda value: 0, lambda scale, value: 0, lambda value, scale, bias=0: 0]
)
def test_a_target_with_other_parameters_is_named(changed):
    library = library_with(compute=changed)
    with pytest.raises(RuntimeError, match=r"`compute` of library, which takes \("):
        around(library, "compute")(doubling)
    assert library.compute is changed


def test_every_patch_of_a_module_runs_when_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "patched_library.py").write_text("seen = []")
    monkeypatch.syspath_prepend(tmp_path)
    for number in range(2):
        after_import("patched_library", lambda module, number=number: module.seen.append(number))
    __import__("patched_library")
    assert sys.modules.pop("patched_library").seen == [0, 1]
