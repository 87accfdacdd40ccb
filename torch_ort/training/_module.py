import functools
import inspect
import itertools
import re
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch_ort._diagnostics.explain import explain
from torch_ort._integrations import hf_accelerate
from torch_ort._private import MODULE_STATE, dynamo_config, dynamo_errors
from torch_ort._support.files import replace_file
from torch_ort.compiler import Compiler, Function
from torch_ort.training._log import LogLevel, log

# How many graphs Dynamo may make of one function before it leaves that to PyTorch.
GRAPHS_PER_FUNCTION = 64
_CONTAINER_METHODS = (
    "__len__",
    "__iter__",
    "__reversed__",
    "__contains__",
    "__getitem__",
    "__setitem__",
    "__delitem__",
)
_CANNOT_CAPTURE = (
    dynamo_errors.Unsupported,
    dynamo_errors.UserError,
    dynamo_errors.FailOnRecompileLimitHit,
    GuardOnDataDependentSymNode,
)
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class DebugOptions:
    """What an `ORTModule` says about its graphs, and whether it writes them as ONNX files."""

    log_level: LogLevel = LogLevel.WARNING
    save_onnx: bool = False
    onnx_prefix: str = ""

    def __post_init__(self) -> None:
        for name, kind in (("log_level", LogLevel), ("save_onnx", bool), ("onnx_prefix", str)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {getattr(self, name)!r}")
        if not re.fullmatch(r"[\w .+-]*", self.onnx_prefix):
            raise ValueError(
                f"onnx_prefix {self.onnx_prefix!r} must be the start of a file's name, with no "
                "folder: letters, digits, spaces and any of _.+-"
            )


class _Reporter:
    """Logs and saves each graph when it first runs."""

    def __init__(self, options: DebugOptions) -> None:
        self._options = options
        self._counts: Counter[str] = Counter()

    def observe(self, kind: str, function: Function) -> Function:
        if not self._options.save_onnx and self._options.log_level > LogLevel.INFO:
            return function
        is_new = True

        def run(*inputs: Any) -> Any:
            nonlocal is_new
            if not is_new:
                return function(*inputs)
            with explain() as report:
                results = function(*inputs)
            is_new = False
            for graph in report.graphs:
                if graph.why_cut.startswith("torch.compile"):
                    self._report(kind, graph.ops, graph.model)
            log(self._options.log_level, LogLevel.VERBOSE, str(report))
            return results

        return run

    def _report(self, kind: str, ops: str, model: bytes) -> None:
        name = f"{kind}_{self._counts[kind]}"
        self._counts[kind] += 1
        log(self._options.log_level, LogLevel.INFO, f"ORTModule built the graph {name}: {ops}")
        if self._options.save_onnx:
            replace_file(f"{self._options.onnx_prefix or 'ortmodule'}_{name}.onnx", model)


def _call(module: torch.nn.Module, arguments: Any, keywords: Any) -> Any:
    return module(*arguments, **keywords)


def _own_copy(function: Any) -> Function:
    """Dynamo keeps its graphs, and its limit on them, for each code object."""
    code = function.__code__.replace(co_name=f"ort_module_{next(_serial_numbers)}")
    return types.FunctionType(code, function.__globals__)


class _Runner:
    """Runs a module as one graph if it can, and from the first time that it cannot, in pieces."""

    def __init__(self, options: DebugOptions) -> None:
        self.options = options
        backend = Compiler(observe=_Reporter(options).observe)
        self._whole: Function | None = torch.compile(
            _own_copy(_call), backend=backend, fullgraph=True
        )
        self._in_pieces = torch.compile(_own_copy(_call), backend=backend)

    def run(self, *call: Any) -> Any:
        settings = {"recompile_limit": GRAPHS_PER_FUNCTION, "skip_nnmodule_hook_guards": False}
        with dynamo_config.patch(settings):
            if self._whole is None:
                return self._in_pieces(*call)
            try:
                return self._whole(*call)
            except _CANNOT_CAPTURE as error:
                reason = _describe(error)
            results = self._in_pieces(*call)  # which raises if the module itself does
        self._whole = None
        message = f"ORTModule cannot capture {type(call[0]).__name__} whole. {reason}"
        log(self.options.log_level, LogLevel.WARNING, message)
        return results


def _describe(error: Exception) -> str:
    cause = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])
    frames = getattr(error, "real_stack", None)
    if not frames:
        return f"Some of it runs in PyTorch: {cause}"
    place = f"`{frames[-1].line}` at {frames[-1].filename}:{frames[-1].lineno}"
    return f"The first part that runs in PyTorch is {place}: {cause}"


class ORTModule(torch.nn.Module):
    """Runs a module's forward and backward passes as graphs. Its state stays the module's."""

    module: torch.nn.Module
    _runner: _Runner

    def __new__(cls, module: Any = None, *_arguments: Any, **_keywords: Any) -> "ORTModule":
        classes: Any = cls, type(module)
        return super().__new__(_like(*classes) if isinstance(module, torch.nn.Module) else cls)

    def __init__(self, module: torch.nn.Module, debug_options: DebugOptions | None = None) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"ORTModule wraps a torch.nn.Module, not a {type(module).__name__}")
        if not isinstance(debug_options, DebugOptions | None):
            raise TypeError(f"debug_options must be DebugOptions, not {debug_options!r}")
        super().__init__()
        del self.__dict__["training"]
        self.__dict__.update({name: module.__dict__[name] for name in MODULE_STATE})
        self.__dict__.update(module=module, _runner=_Runner(debug_options or DebugOptions()))

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self._runner.run(self.module, arguments, keywords)

    def _get_name(self) -> str:
        return str(self.module._get_name())  # by which Trainer knows whether to shift labels

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "module"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in self.__dict__ or hasattr(ORTModule, name)
        if is_own:
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ORTModule, (self.module, self._runner.options)

    def __repr__(self) -> str:
        return f"ORTModule({self.module!r})"

    # The module's class, or its hooks, may have changed each of these.
    def train(self, mode: bool = True) -> "ORTModule":
        self.module.train(mode)
        return self

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "ORTModule":
        self.module._apply(fn, recurse)
        return self

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.state_dict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.load_state_dict(*arguments, **keywords)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self.module._load_from_state_dict(*arguments, **keywords)


@functools.cache
def _like(base: Any, wrapped: Any) -> type[ORTModule]:
    """A subclass with what is looked for on a module's class.

    Python finds `len()` and its like there. Trainers read its name and the signature of `forward`,
    to tell a batch's inputs from its labels.
    """

    def forwarding(name: str) -> Function:
        return lambda self, *arguments: getattr(self.module, name)(*arguments)

    def forward(self: ORTModule, *arguments: Any, **keywords: Any) -> Any:
        return ORTModule.forward(self, *arguments, **keywords)

    names = [name for name in _CONTAINER_METHODS if hasattr(wrapped, name)]
    methods = {name: forwarding(name) for name in names if not hasattr(base, name)}
    if base.forward is ORTModule.forward and not issubclass(wrapped, torch.jit.ScriptModule):
        forward.__signature__ = inspect.signature(wrapped.forward)  # type: ignore[attr-defined]
        methods["forward"] = forward
    name = f"{base.__name__}[{wrapped.__name__}]"
    return type(name, (base,), {"__module__": base.__module__, **methods})


hf_accelerate.unwrap_when_saving(ORTModule)
