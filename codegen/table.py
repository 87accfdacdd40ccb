"""Reads the op table, and joins each row with its entry in PyTorch's native_functions.yaml."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torchgen
import yaml
from torchgen.gen import parse_native_yaml
from torchgen.model import Argument, Location, NativeFunction, SchemaKind

# Arguments that only describe the result, whose type a rule is given anyway.
RESULT_ARGUMENTS = frozenset(
    ["size", "keepdim", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"]
)
PLACEMENT_ARGUMENTS = frozenset(["layout", "device", "pin_memory", "memory_format", "generator"])


class TableError(Exception):
    """A mistake in the op table."""


def names_in(*expressions: str | None) -> set[str]:
    """The variables that C++ expressions mention, leaving out members and function names."""
    text = " ".join(filter(None, expressions))
    return set(re.findall(r"(?<![.:\w])[A-Za-z_]\w*\b(?![({])", text))


@dataclass(frozen=True)
class Row:
    """One op. The comment at the top of ops.yaml describes the fields after `relatives`."""

    family: str
    function: NativeFunction
    relatives: list[NativeFunction]  # its functional, in-place and out forms
    rule: str
    promote: str | None = None
    onnx: str | None = None
    when: str | None = None
    shape: str | None = None
    schema: str | None = None
    random: bool = False
    checks: bool = False
    layer: bool = False
    slow: bool = False
    float8: bool = False
    recent: bool = False
    kernel: list[str] = field(default_factory=list)
    fixed: dict[str, list[float | str]] = field(default_factory=dict)
    lift: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.function.func.name)

    @property
    def identifier(self) -> str:
        return self.name.replace(".", "_").strip("_")

    @property
    def arguments(self) -> list[Argument]:
        return list(self.function.func.arguments.flat_non_out)

    @property
    def is_structured(self) -> bool:
        return any(relative.structured for relative in self.relatives)

    @property
    def kernels(self) -> list[NativeFunction]:
        """The forms that get a kernel on the device."""
        if not (self.is_structured or self.shape):
            return []
        if self.function.func.kind() == SchemaKind.out:
            return [self.function]
        return [
            relative
            for relative in self.relatives
            if "generated" not in relative.tags
            and not relative.has_composite_implicit_autograd_kernel
        ]

    def read_by(self, *expressions: str | None) -> list[tuple[int, Argument]]:
        """The arguments that the expressions mention, with their positions."""
        names = names_in(*expressions)
        arguments = enumerate(self.function.func.arguments.flat_all)
        return [(position, argument) for position, argument in arguments if argument.name in names]

    @property
    def recorded(self) -> list[tuple[int, Argument]]:
        """The arguments that lowering needs. PyTorch's kernel needs all but those of placement."""
        if not self.kernel:
            return self.read_by(self.rule, self.promote, self.onnx)
        return [(i, x) for i, x in enumerate(self.arguments) if x.name not in PLACEMENT_ARGUMENTS]

    def type_of(self, argument: Argument) -> str:
        """The schema type, without the length of a list."""
        return re.sub(r"\[\d+\]", "[]", str(argument.type)) + "?" * (argument.name in self.optional)

    def validate(self) -> None:
        known = {argument.name for argument in self.arguments}
        if unknown := {*self.fixed, *self.lift, *self.optional, *self.unused} - known:
            raise TableError(f"{self.name} has no argument named {', '.join(sorted(unknown))}")
        if not set(self.kernel) <= {"cpu", "gpu"} or (self.kernel and (self.checks or self.random)):
            raise TableError(
                f"{self.name}: `kernel` lists cpu or gpu, and no op that checks or draws"
            )
        used = names_in(self.rule, self.promote, self.when, self.shape, self.onnx)
        if self.random:
            used.add("generator")
        if ignored := known - used - RESULT_ARGUMENTS - set(self.unused):
            raise TableError(
                f"the row for {self.name} ignores {', '.join(sorted(ignored))}: "
                "use it in an expression, or list it under `unused`"
            )


def own_function(name: str, schema: str) -> NativeFunction:
    entry: dict[str, object] = {
        "func": f"torch_ort::{name}{schema}",
        "dispatch": {"CompositeExplicitAutograd": name},
    }
    return NativeFunction.from_yaml(entry, Location("ops.yaml", 0), {"pt2_compliant_tag"})[0]


def load_table(path: Path) -> list[Row]:
    native = Path(torchgen.__file__).parent / "packaged/ATen/native"
    parsed = parse_native_yaml(str(native / "native_functions.yaml"), str(native / "tags.yaml"))
    by_name = {str(function.func.name): function for function in parsed.native_functions}
    by_signature = defaultdict(list)
    for function in parsed.native_functions:
        by_signature[function.func.signature()].append(function)

    rows = []
    for family, entries in yaml.safe_load(path.read_text(encoding="utf-8")).items():
        for name, fields in entries.items():
            if "schema" in fields:
                by_name[name] = own_function(name, fields["schema"])
                by_signature[by_name[name].func.signature()] = [by_name[name]]
            if name not in by_name:
                if fields.get("recent"):
                    continue
                raise TableError(f"PyTorch has no op named {name}")
            function = by_name[name]
            try:
                row = Row(family, function, by_signature[function.func.signature()], **fields)
            except TypeError as error:
                raise TableError(f"the row for {name} is malformed: {error}") from error
            row.validate()
            rows.append(row)
    return rows
