"""Emits the code that hands a call's arguments to its rule. It needs no PyTorch headers."""

from torchgen.model import Argument

from codegen.table import Row

RULE_TYPES = {
    "Tensor": "Value",
    "Scalar": "Value",
    "Tensor[]": "OptionalValues",
    "Tensor?[]": "OptionalValues",
    "SymInt": "Dim",
    "SymInt[]": "Shape",
    "int": "int64_t",
    "int[]": "Ints",
    "bool": "bool",
    "bool[]": "Ints",
    "float": "double",
    "str": "std::string",
}

# Operands of pointwise ops that take no part in type promotion. Coefficients are cast all the same.
CONDITIONS = frozenset(["condition", "mask", "sorter"])
COEFFICIENTS = frozenset(["alpha", "value"])
FORM_FILES = "layers", "quantized", "shapes"


def rule_type(row: Row, argument: Argument) -> str:
    return "Value" if argument.name in row.lift else RULE_TYPES[row.type_of(argument).rstrip("?")]


def declare(row: Row, position: int, argument: Argument) -> str:
    getter = "get_optional" if row.type_of(argument).endswith("?") else "get"
    return f"const auto {argument.name} = call.{getter}<{rule_type(row, argument)}>({position});"


def promotion(row: Row, values: list[tuple[int, Argument]]) -> str:
    operands = [p for p, argument in values if argument.name not in CONDITIONS | COEFFICIENTS]
    coefficients = [p for p, argument in values if argument.name in COEFFICIENTS]
    lists = ", ".join("{" + ", ".join(map(str, items)) + "}" for items in (operands, coefficients))
    return f"call.promote({row.promote}, {lists});"


def signature(row: Row) -> str:
    return f"Values lower_{row.identifier}(Call& call)"


def definition(row: Row) -> str:
    read = row.read_by(row.rule, row.promote)
    values = [entry for entry in read if rule_type(row, entry[1]) == "Value"]
    lines = ["if (!call.has_elements()) return call.empty_results();"]
    lines += [declare(row, *entry) for entry in read if entry not in values]
    if row.promote:
        lines += ["using enum Promotion;", promotion(row, values)]
    lines += [declare(row, *entry) for entry in values]
    lines.append(f"return call.conform({row.rule});")
    return signature(row) + " {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def emit_rules(family: str, rows: list[Row]) -> str:
    definitions = "\n".join(definition(row) for row in rows if row.family == family)
    return (
        f'#include "aten_ops/rules/{family}.h"\n\n'
        f"namespace torch_ort::aten_ops {{\n\n{definitions}\n}}  // namespace torch_ort::aten_ops\n"
    )


def form_entry(row: Row) -> str:
    lines = [declare(row, *entry) for entry in row.read_by(row.onnx)]
    body = "".join(f"        {line}\n" for line in (*lines, f"return as_values({row.onnx});"))
    head = "[](Call& call, [[maybe_unused]] const File& file)"
    return f'      {{"{row.function.namespace}::{row.name}", {head} {{\n{body}      }}}},\n'


def emit_forms(rows: list[Row]) -> str:
    headers = "".join(f'#include "aten_ops/onnx_forms/{name}.h"\n' for name in FORM_FILES)
    return (
        f"#include <map>\n\n{headers}\nnamespace torch_ort::aten_ops {{\n\n"
        "Form find_form(std::string_view op) {\n"
        "  static const std::map<std::string_view, Form> forms{\n"
        + "".join(form_entry(row) for row in rows if row.onnx)
        + "  };\n  const auto found = forms.find(op);\n"
        "  return found == forms.end() ? nullptr : found->second;\n"
        "}\n\n}  // namespace torch_ort::aten_ops\n"
    )
