"""Every private name of PyTorch's that this package uses.

Any release may change these, so no other module spells one. test/tools/test_private_names.py checks
that, and has a test of what is assumed of each. ATen ops, such as `aten._to_copy`, are not counted.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch import _check as check
from torch import _functionalize_unsafe_set as take_memory
from torch import _pack_padded_sequence as pack_padded_sequence
from torch import _register_device_module as register_device_module
from torch import _TorchCompileInductorWrapper as InductorBackend
from torch._C import DisableTorchFunction, DispatchKey
from torch._C import _dispatch_get_all_op_names as all_op_names
from torch._C import _get_privateuse1_backend_name as outside_device_name
from torch._C._dynamo.guards import dict_version
from torch._decomp import _core_aten_decompositions_post_autograd as core_decompositions
from torch._decomp import get_decompositions
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import clone_preserve_strides, suggest_memory_format
from torch._refs import tensor as tensor_from_pieces
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    is_fake,
    unset_fake_temporarily,
)
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,
    dispatch_functionalize,
)
from torch.autograd import _get_sequence_nr as next_sequence_number
from torch.nn.modules.batchnorm import _NormBase as NormWithStatistics
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._python_dispatch import return_and_correct_aliasing as follow_view_in_place
from torch.utils._pytree import (
    tree_any_only,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

from torch_ort._support.thread_patches import redirected, replaced, replaced_field

# These take up to seconds to import, so each is looked up when a module asks for it.
ON_DEMAND = {
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "aot_config": "torch._functorch.config",
    "aot_function": "torch._functorch.aot_autograd:aot_function",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "default_partition": "torch._functorch.partitioners:default_partition",
    "dynamo_config": "torch._dynamo.config",
    "dynamo_errors": "torch._dynamo.exc",
    "flex_attention_op": "torch._higher_order_ops.flex_attention:flex_attention",
    "fma": "torch._inductor.inductor_prims:fma",
    "InputMutation": "torch._functorch._aot_autograd.descriptors:InputMutationAOTOutput",
    "inductor_config": "torch._inductor.config",
    "int_oo": "torch.utils._sympy.numbers:int_oo",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "OutputCode": "torch._inductor.output_code:OutputCode",
    "SerializableAOT": "torch._dynamo.aot_compile_types:BundledAOTAutogradSerializableCallable",
    "SerializableCallable": "torch._dynamo.aot_compile_types:SerializableCallable",
    "SerializableCompiler": "torch._functorch.aot_autograd:SerializableAOTDispatchCompiler",
    "size_functions": "torch.utils._sympy.functions",
    "symbolic_extreme": "torch._export.non_strict_utils:_tensor_min_max",
    "SymbolicArguments": "torch._export.non_strict_utils:_NonStrictTorchFunctionHandler",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
}
FLEX_DEVICE_CHECK = "_validate_device"  # a function of `torch.nn.attention.flex_attention`
FAST_PATH_DEVICE_CHECK = "_check_arg_device"  # a function of `torch.nn.modules.activation`
GROUP_MAKER = "_new_process_group_helper"  # a function of `distributed_c10d`
GROUP_BATCH_END = "_end_coalescing"  # a method of `ProcessGroup`
# The attributes in which a module keeps its parameters, buffers and children.
MODULE_STATE = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
# Those that a call does not read, or that change only together with its hooks.
IDLE_MODULE_STATE = {
    "_non_persistent_buffers_set",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
}
# The dictionaries of the hooks that are called for every module.
GLOBAL_MODULE_HOOKS = [
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def __getattr__(name: str) -> Any:
    if name not in ON_DEMAND:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return pkgutil.resolve_name(ON_DEMAND[name])


# Ops


def schema_of(op: OpOverload) -> Any:
    return op._schema


def call_kernel(op: OpOverload, key: DispatchKey, /, *arguments: Any, **keywords: Any) -> Any:
    return op._op_dk(key, *arguments, **keywords)


def op_name(function: Any) -> str | None:
    """The name of a packet such as `torch.ops.aten.add`, and None for any other function."""
    return (
        function._qualified_op_name if isinstance(function, torch._ops.OpOverloadPacket) else None
    )


def without_device_autocast() -> Any:
    keys = torch._C.DispatchKeySet(DispatchKey.AutocastPrivateUse1)
    return torch._C._ExcludeDispatchKeyGuard(keys)


def implement_flex_attention(kernel: Callable[..., Any]) -> None:
    """On the device, `kernel` takes the op's place above autograd, and has to follow autocast."""
    op = pkgutil.resolve_name(ON_DEMAND["flex_attention_op"])
    keys = DispatchKey.AutocastPrivateUse1, DispatchKey.AutogradPrivateUse1, DispatchKey.PrivateUse1
    for key in keys:
        if key not in op.py_kernels:
            op.py_impl(key)(kernel)


def function_modes() -> tuple[torch.device, ...] | None:
    """The devices of the `torch.device` contexts in force, or None if there is any other mode."""
    if not torch._C._len_torch_function_stack():
        return ()
    modes = torch.overrides._get_current_function_mode_stack()
    are_devices = all(type(x).__module__ == "torch.utils._device" for x in modes)
    return tuple(x.device for x in modes) if are_devices else None


def choosing_loss_precision() -> list[tuple[type, str]]:
    """The method that resolves the "auto" options of `linear_cross_entropy`, where there is one."""
    options = getattr(nn, "LinearCrossEntropyOptions", None)
    return [(options, "_adjust")] if options else []


# Tensors and autograd


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or else `x`."""
    return x if x._base is None else x._base


def write_count(x: Tensor) -> int:
    return x._version


def watch_for_writes(x: Tensor) -> bool:
    """Marks a cpu tensor's storage as copy-on-write, if it can be. It has one owner, so the next
    write only takes the mark away. Unlike `write_count`, this sees a write through `.data`."""
    try:
        torch._lazy_clone(x.detach())
    except RuntimeError:  # as for shared memory, or that of an array
        return False
    return True


def is_unwritten(x: Tensor) -> bool:
    """Since `watch_for_writes(x)`."""
    return torch._C._is_cow_tensor(x)


def gradient_hooks(x: Any) -> tuple[Any, ...]:
    """It changes when `x` gets a hook, or is told to retain its gradient."""
    return x.retains_grad, *(x._backward_hooks or ()), *(x._post_accumulate_grad_hooks or ())


def keep_hooks_in(x: Tensor, hooks: dict[int, Any]) -> None:
    """`x.register_hook` will put them there. `x` must be no leaf, and have no hooks yet."""
    tensor: Any = x
    tensor._backward_hooks = hooks
    tensor.grad_fn._register_hook_dict(x)


def sequence_number(node: Any) -> Any:
    return node._sequence_nr()


def before_backward_passes(inspect: Callable[[Sequence[Any], Sequence[Any]], None]) -> None:
    """From now on, `inspect(roots, inputs)` precedes each backward pass that names its inputs."""
    autograd: Any = torch.autograd
    run, untraced = autograd._engine_run_backward, torch.compiler.disable(inspect)

    def checked(roots: Any, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > 3 and arguments[3]:
            untraced(roots, arguments[3])
        return run(roots, *arguments, **keywords)

    torch._dynamo.eval_frame.skip_code(checked.__code__)  # as Dynamo skips autograd's own frames
    autograd._engine_run_backward = checked


def is_transforming() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def is_transformed(x: Tensor) -> bool:
    """Whether `x` is an argument of a function under a `torch.func` transform."""
    return torch._C._functorch.is_functorch_wrapped_tensor(x) or torch._is_functional_tensor(x)


# Modules and containers


def tensor_without_memory(kind: Any, like: Tensor, device: torch.device) -> Any:
    """Of a subclass that has `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def share_backend(group: Any, memory: torch.device, backend_type: Any) -> None:
    """Makes a process group's backend for that memory its backend for "ort" too."""
    if torch.device(memory.type) in group._device_types:
        backend_type = backend_type or group.BackendType.CUSTOM
        group._register_backend(torch.device("ort"), backend_type, group._get_backend(memory))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hooks_of(module: nn.Module) -> list[Any]:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return [hook for kind in kinds for hook in vars(module)[kind].values()]


def module_of(method: Any) -> Any:
    """A module that shares its state with the owner of a `ScriptMethod`."""
    return torch.jit._recursive.wrap_cpp_module(method.owner)


def container_kind(x: object) -> Any:
    """The functions with which PyTorch flattens `x`, or None if it is a leaf."""
    return _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(x))


# Tracing


def is_functionalizing() -> bool:
    """True in the code that `dispatch_functionalize` runs, and false inside the ops it calls."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def trace_symbolically(
    function: Callable[..., Any],
    decompositions: Any,
    new_graph: Callable[[], fx.Graph],
    *arguments: Any,
) -> fx.GraphModule:
    """The function may also use real tensors that are not among its arguments."""
    from torch.fx.experimental.proxy_tensor import PythonKeyTracer, make_fx

    def trace(tracer: Any, root: Any, placeholders: Any) -> Any:
        """FX's own patches `Module.__call__` for all threads, which `make_fx` has no use for."""
        tracer.root, tracer.graph, tracer.tensor_attrs = nn.Module(), new_graph(), {}
        root, proxies = tracer.create_args_for_root(root, False, placeholders)
        tracer.create_node("output", "output", (tracer.create_arg(root(*proxies)),), {})
        return tracer.graph

    traced = make_fx(function, decompositions, "symbolic", _allow_non_fake_inputs=True)
    with replaced(PythonKeyTracer, "trace", trace):
        return traced(*arguments)


# Each of these contexts acts in the calling thread alone, which must hold `compile_lock`.


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """`torch.compiler.is_compiling()` and `is_exporting()` are true."""
    if hasattr(torch.compiler, "_session_flags"):
        with pkgutil.resolve_name("torch._export.utils:_compiling_state_context")():
            yield
    else:  # Older releases have one flag for all threads.
        with (
            replaced(torch.compiler, "is_compiling", lambda: True),
            replaced(torch.compiler, "is_exporting", lambda: True),
        ):
            yield


def without_dynamo() -> Any:
    """What `torch.compiler.set_stance("force_eager")` does for all threads."""
    stance = pkgutil.resolve_name("torch._dynamo.eval_frame:DynamoStance")
    return replaced_field(stance, "stance", "force_eager")


@contextlib.contextmanager
def plain_cpu_ops() -> Iterator[None]:
    """Keeps a trace from depending on sizes, or using private ops, for oneDNN's or NNPACK's sake.
    The flags in `torch.backends` would turn those libraries off for all threads."""
    formulas, backends = torch._decomp.decompositions, pkgutil.resolve_name("torch._C:_ConvBackend")
    select: Any = torch._C._select_conv_backend

    def plain_convolution(input: Tensor, weight: Tensor, **options: Any) -> Any:
        # On the meta device, this only checks the sizes.
        select(*(torch.empty(x.shape, device="meta") for x in (input, weight)), **options)
        return backends.Slow2d if weight.dim() < 5 else backends.Slow3d

    plain_lstm = formulas.one_layer_lstm
    with (
        redirected(torch._C, "_select_conv_backend", plain_convolution),
        redirected(formulas, "select_one_layer_lstm_function", lambda *_: plain_lstm),
    ):
        yield


def pooled_sizes_from(formula: Callable[..., Any]) -> Any:
    """Fake pooling kernels get the size of an axis from this function."""
    return redirected(torch._meta_registrations, "pooling_output_shape_pad_lr", formula)


_RESHAPE_BY_STEPS = torch._refs._reshape_view_helper_core_alg


def _is_quotient(size: Any) -> bool:
    from torch.utils._sympy.functions import FloorDiv

    return isinstance(size, torch.SymInt) and bool(size.node.expr.has(FloorDiv))


def reshaping_to_given_sizes() -> Any:
    """A fake reshape splits and merges axes as the example's sizes allow, and has sizes that hold
    only then: [n, 4] as [2, n, 2] ends in `4 * (n // 2) // n`. This puts the given ones back."""

    def reshape(x: Tensor, shape: Any, allow_copy: bool) -> Tensor:
        if torch._prims_common.is_contiguous_or_false(x):
            return x.as_strided(shape, torch._prims_common.make_contiguous_strides_for(shape))
        y: Tensor = _RESHAPE_BY_STEPS(x, shape, allow_copy)
        sizes: Any = zip(y.shape, shape, strict=True)
        is_split = any(_is_quotient(n) and str(n) != str(given) for n, given in sizes)
        return y.as_strided(shape, y.stride()) if is_split else y

    return redirected(torch._refs, _RESHAPE_BY_STEPS.__name__, reshape)


def unchecked_distributions() -> Any:
    return replaced(torch.distributions.Distribution, "_validate_args", False)


# AOTAutograd


def keep_saved_tensors() -> None:
    """AOTAutograd takes a backward graph to overwrite them, and so refuses to run it twice."""
    context = TracingContext.try_get()
    if context is not None and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs.clear()


def pickle_graph(module: fx.GraphModule) -> bytes:
    """With the fake value and the source line of each node."""
    from torch.fx._graph_pickler import GraphPickler, Options

    options = Options(None, node_metadata_key_filter=lambda key: key in ("val", "stack_trace"))
    return GraphPickler.dumps(module, options)


def unpickle_graph(data: bytes) -> Any:
    from torch.fx._graph_pickler import GraphPickler
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with without_dispatch_modes():
        return GraphPickler.loads(data, FakeTensorMode(shape_env=ShapeEnv()))


def is_tangent(placeholder: fx.Node) -> bool:
    """Whether an input of AOTAutograd's backward graph is the gradient of an output."""
    return placeholder.name.startswith("tangents")


def is_backward(node: fx.Node) -> bool:
    """Whether a node of AOTAutograd's joint graph was traced from the backward pass."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def traced_code() -> Sequence[CodeType]:
    """Of the functions that Dynamo has traced for the graph that is being compiled."""
    return TracingContext.get_traced_code() or ()


# Symbolic sizes


def example_size(size: Any) -> int:
    """Its value in the call that is traced, with no guard. It is 0 if it depends on values."""
    return int((size.node.hint or 0) if isinstance(size, torch.SymInt) else size)


def first_expression(size: Any) -> Any:
    """What a `SymInt` was made as. Its `node.expr` has also had equal sizes substituted."""
    return size.node._expr


def static_value(shapes: Any, term: Any) -> Any:
    """The value of a term, if the ranges of its symbols decide it."""
    return shapes._maybe_evaluate_static(term)


def is_choosing_strides(shapes: Any, frame: FrameType | None) -> bool:
    """Whether the guard that `frame` adds to a `ShapeEnv` only chooses strides, or one of two equal
    formulas. If PyTorch moves such a branch, the answer is False and the guard is checked."""
    from torch.fx.experimental import recording, sym_node

    relays = {each.__name__ for each in (torch, recording, sym_node)}
    relays |= {kind.__module__ for kind in type(shapes).__mro__}
    while frame is not None and frame.f_globals.get("__name__") in relays:
        frame = frame.f_back
    layouts = (
        torch._refs._reshape_view_helper,
        _RESHAPE_BY_STEPS,
        torch._meta_registrations._exec_fft,
    )
    return frame is not None and (
        frame.f_globals is vars(torch._prims_common)
        or frame.f_code in [each.__code__ for each in layouts]
    )
