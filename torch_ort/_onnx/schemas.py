"""What ONNX itself says of an op: whether a node is well formed, and the body of a function."""

import copy
import functools
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper, inliner
from onnx.defs import OpSchema

from torch_ort._onnx.known import NeedsValues
from torch_ort._onnx.model import domain_of, opsets_of
from torch_ort._onnx.nesting import subgraphs
from torch_ort._onnx.table import CONTRIB, NEWEST_OPSET, OPS

# ONNX Runtime has these in ONNX's domain, at opsets in which ONNX does not.
_GUESTS = (
    *("LayerNormalization", "SimplifiedLayerNormalization", "Affine", "Crop", "DynamicSlice"),
    *("ImageScaler", "MeanVarianceNormalization", "ParametricSoftplus", "Scale", "ScaledTanh"),
    "ThresholdedRelu",
)
# Versions of an op that have the inputs and the rules of another entry in the table.
_RENAMED = {("Resize", 10): "Upsample", ("Scan", 8): "Scan of a batch"}


def describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node '{node.name or ', '.join(node.output)}'"


@functools.lru_cache(1024)
def _schema(op: str, version: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _check(node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
    if node.op_type == "Constant" and len(node.attribute) == 1 and len(node.output) == 1:
        return  # its data may have been taken out
    if subgraphs(node) or node.domain == "ai.onnx":
        node = copy.deepcopy(node)
        node.domain = domain_of(node.domain)
        for graph in subgraphs(node):  # which are checked in their own scopes
            graph.CopyFrom(onnx.GraphProto(name="body"))
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {node.domain: opsets[node.domain]}
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"{describe(node)} is malformed: {error}") from None


def look_up(node: onnx.NodeProto, opsets: Mapping[str, int]) -> tuple[str | None, OpSchema | None]:
    """The op's name in the table, or None if its body is to run, and ONNX's schema of it."""
    domain = domain_of(node.domain)
    name, version = ".".join(filter(None, (domain, node.op_type))), opsets.get(domain, 0)
    schema = _schema(node.op_type, version, domain)
    if schema is None and name in _GUESTS:
        return f"{CONTRIB}.{name}", None
    if domain == CONTRIB and version <= 1 and name in OPS:  # its optimizer may name no version
        return name, None
    is_ours = schema is not None and name in OPS and schema.since_version <= NEWEST_OPSET
    if schema is not None and (is_ours or _has_body(schema)):
        _check(node, opsets)
        return _RENAMED.get((name, schema.since_version), name) if is_ours else None, schema
    if name in OPS and domain not in opsets:
        raise ValueError(f"the model is truncated, or names no opset for {describe(node)}")
    where = f" in opset {version}" if name in OPS else ""
    raise NotImplementedError(f"the op {name}, of {describe(node)}, is not supported{where}")


def body_of(
    node: onnx.NodeProto, schema: OpSchema, version: int, types: Sequence[onnx.TypeProto]
) -> tuple[onnx.GraphProto, dict[str, int]]:
    """A graph of the node's inputs and outputs that have names, and the opsets of its ops."""
    call = copy.deepcopy(node)
    given = {x.name for x in call.attribute}
    defaults = (x.default_value for name, x in schema.attributes.items() if name not in given)
    call.attribute.extend(x for x in defaults if x.name)
    call.input[:] = [name and f"input of {node.op_type} {i}" for i, name in enumerate(node.input)]
    function = _function(call, schema, version, types)
    call.domain = function.domain = "body"
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names if name]
        for names in (call.input, call.output)
    )
    model = helper.make_model(
        helper.make_graph([call], "body", inputs, outputs),
        opset_imports=[*function.opset_import, helper.make_opsetid("body", 1)],
        functions=[function],
    )
    return inliner.inline_local_functions(model).graph, opsets_of(function)


def _function(
    call: onnx.NodeProto, schema: OpSchema, version: int, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    plain = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = [*plain, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    chosen = max((x for x in versions if x <= version), default=min(versions))
    if chosen in plain:
        data = schema.get_function_with_opset_version(chosen)  # type: ignore[attr-defined]
    else:
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            chosen, call.SerializeToString(), [x.SerializeToString() for x in types]
        )
    if not data:
        raise NeedsValues("ONNX gives no body for these attributes, types and sizes")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    return function
