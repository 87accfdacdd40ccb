"""Emits each op's checks and shape inference, and the lists of operators and device kernels."""

from torchgen.api.meta import name as meta_name
from torchgen.model import Argument, NativeFunction, NativeFunctionsGroup, SchemaKind

from codegen.rules import signature
from codegen.table import Row

# How to get an argument of each schema type out of an IValue.
UNBOXERS = {
    "Tensor": "{}.toTensor()",
    "Tensor?": "{}.toOptional<at::Tensor>()",
    "Tensor[]": "{}.toTensorVector()",
    "Tensor?[]": "{}.toOptionalTensorList()",
    "Scalar": "{}.toScalar()",
    "Scalar?": "{}.toOptional<at::Scalar>()",
    "ScalarType": "{}.toScalarType()",
    "ScalarType?": "{}.toOptional<at::ScalarType>()",
    "int": "{}.toInt()",
    "int?": "{}.toOptional<int64_t>()",
    "int[]": "{}.toDimVector()",
    "int[]?": "{}.to<c10::OptionalArray<int64_t>>()",
    "bool": "{}.toBool()",
    "bool?": "{}.toOptional<bool>()",
    "bool[]": "{}.toBoolList()",
    "float": "{}.toDouble()",
    "float?": "{}.toOptional<double>()",
    "str": "{}.toStringView()",
    "str?": "{}.toOptional<std::string_view>()",
}

# Where a meta class takes another type than the one that holds the argument.
META_ADAPTERS = {
    "Tensor?": "optional_ref({})",
    "Scalar?": "optional_ref({})",
    "Tensor[]": "at::TensorList({})",
}

VARIANTS = {
    SchemaKind.functional: "Functional",
    SchemaKind.mutable: "Functional",  # its shape helper names the arguments that it writes
    SchemaKind.inplace: "InPlace",
    SchemaKind.out: "Out",
}


def unboxed(row: Row, arguments: list[tuple[int, Argument]]) -> str:
    lines = []
    for position, argument in arguments:
        unboxer = UNBOXERS[row.type_of(argument).replace("SymInt", "int")]
        lines.append(f"  auto&& {argument.name} = {unboxer.format(f'arguments[{position}]')};\n")
    return "".join(lines)


def structured_group(row: Row) -> NativeFunctionsGroup:
    group = NativeFunctionsGroup.from_dict({f.func.kind(): f for f in row.relatives})
    assert group is not None
    return group


def inference(row: Row) -> str | None:
    if row.shape:
        pointwise = str("pointwise" in row.function.tags).lower()
        overlap = f"outputs.overlap(arguments.slice(0, {len(row.arguments)}), {pointwise})"
        results = f"outputs.set_all({row.shape})"
        return unboxed(row, row.read_by(row.shape)) + f"  return !{overlap} && {results};\n"
    if not row.is_structured:
        return None
    passed = ", ".join(
        META_ADAPTERS.get(row.type_of(a), "{}").format(a.name) for a in row.arguments
    )
    meta = f"at::meta::structured_{meta_name(structured_group(row))}"
    return (
        unboxed(row, list(enumerate(row.arguments)))
        + f"  Structured<{meta}>(outputs).meta({passed});\n  return true;\n"
    )


def functions(row: Row) -> str:
    text = f"{signature(row)};\n"
    if row.when:
        body = unboxed(row, row.read_by(row.when)) + f"  return {row.when};\n"
        name = " arguments" if "arguments" in body else " /*arguments*/"
        text += f"static bool covers_{row.identifier}(Arguments{name}) {{\n{body}}}\n"
    if inferred := inference(row):
        head = f"static bool infer_{row.identifier}(Arguments arguments, Outputs& outputs)"
        text += f"{head} {{\n{inferred}}}\n"
    return text


def parameter(row: Row, position: int, argument: Argument) -> str:
    is_scalar = row.type_of(argument).startswith("Scalar")
    fixed = list(row.fixed.get(argument.name, []))
    if is_scalar and argument.default not in (None, "None"):
        fixed.append(float(argument.default))
    lifted = is_scalar or row.type_of(argument).startswith("Tensor") or argument.name in row.lift
    return f"{{{position}, {str(lifted).lower()}, {{{', '.join(map(str, fixed))}}}}}"


def operator_entry(row: Row) -> str:
    parameters = ", ".join(parameter(row, *entry) for entry in row.recorded)
    covers = f"covers_{row.identifier}" if row.when else "nullptr"
    infer = f"infer_{row.identifier}" if inference(row) else "nullptr"
    return (
        f'      {{"{row.function.namespace}::{row.name}", {len(row.arguments)}, {{{parameters}}}, '
        f"{str(row.random).lower()}, {str(row.checks).lower()}, {str(row.layer).lower()}, "
        f"{str(row.slow).lower()}, "
        f"{str(row.float8 or row.function.is_view_op).lower()}, "
        f"{str('pointwise' in row.function.tags or row.name == 'copy').lower()}, "
        f"{str('cpu' in row.kernel).lower()}, {str('gpu' in row.kernel).lower()}, "
        f"lower_{row.identifier}, {covers}, {infer}}},\n"
    )


def kernel_entry(form: NativeFunction, row_index: int) -> str:
    variant = VARIANTS[form.func.kind()]
    schema = "nullptr" if form.namespace == "aten" else f'"{form.func}"'
    op = f"&operators()[{row_index}]"
    return f'      {{"{form.func.name}", Variant::{variant}, {op}, {schema}}},\n'


def emit_kernels(rows: list[Row]) -> str:
    headers = sorted({structured_group(row).root_name for row in rows if row.is_structured})
    kernels = [kernel_entry(form, index) for index, row in enumerate(rows) for form in row.kernels]
    return "".join(
        [
            '#include "aten_ops/outputs.h"\n\n#include <ATen/core/IListRef.h>\n',
            *(f"#include <ATen/ops/{header}_meta.h>\n" for header in headers),
            "\nnamespace torch_ort::aten_ops {\n\n",
            "\n".join(functions(row) for row in rows),
            "\nstd::span<const Operator> operators() {\n  static const Operator table[] = {\n",
            *(operator_entry(row) for row in rows),
            "  };\n  return table;\n}\n",
            "\nstd::span<const EntryPoint> entry_points() {\n",
            "  static const EntryPoint table[] = {\n",
            *kernels,
            "  };\n  return table;\n}\n\n}  // namespace torch_ort::aten_ops\n",
        ]
    )
