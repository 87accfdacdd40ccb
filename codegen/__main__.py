import sys
from pathlib import Path

from codegen.kernels import emit_kernels
from codegen.rules import emit_forms, emit_rules
from codegen.table import TableError, load_table

NOTICE = "// Generated from codegen/ops.yaml. Do not edit.\n\n"
FAMILIES = Path(__file__).parents[1] / "aten_ops/rules"


def write_if_changed(path: Path, text: str) -> None:
    """Leaves an unchanged file alone, so that the build does not compile it again."""
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")


def main(folder: Path) -> None:
    try:
        rows = load_table(Path(__file__).with_name("ops.yaml"))
    except TableError as error:
        sys.exit(f"codegen/ops.yaml: {error}")
    folder.mkdir(parents=True, exist_ok=True)
    write_if_changed(folder / "kernels.cpp", NOTICE + emit_kernels(rows))
    write_if_changed(folder / "onnx_forms.cpp", NOTICE + emit_forms(rows))
    # The build expects a file for each family, even one whose ops this PyTorch lacks.
    for family in (header.stem for header in FAMILIES.glob("*.h")):
        write_if_changed(folder / f"{family}_rules.cpp", NOTICE + emit_rules(family, rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
