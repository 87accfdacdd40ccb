"""Python imports point one way: from a name in this list to itself, or to one before it."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = [
    "_native",
    "_support",
    "_private",
    "_device",
    "_diagnostics",
    "_jit",
    "_quantization",
    "_integrations",
    "_fx",
    "_tracing",
    "_writing",
    "_onnx",
    "_export",
    "compiler",
    "_torchscript",
    "_claim",
    "eager",
    "device_plugin",
    "lightning",
    "training",
    "__init__",
    "__main__",
]


def imports_of(path):
    """Each imported name as a list of its parts. Imports inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_no_module_of_the_package_imports_a_later_one():
    edges = {
        (path.relative_to(ROOT).parts[1].removesuffix(".py"), [*parts, "__init__"][1])
        for path in (ROOT / "torch_ort").rglob("*.py")
        for parts in imports_of(path)
        if parts[0] == "torch_ort"
    }
    assert len(edges) > 50
    assert [
        (name, other) for name, other in edges if LAYERS.index(other) > LAYERS.index(name)
    ] == []


def test_the_tools_import_nothing_of_the_tests():
    tests = {path.stem for path in (ROOT / "test").iterdir()} - {"tools"} | {"test"}
    found = {parts[0] for path in (ROOT / "tools").rglob("*.py") for parts in imports_of(path)}
    assert "support" in tests and "torch_ort" in found
    assert not found & tests
