"""What torch_ort/_private.py assumes of PyTorch, and that no other module uses a private name."""

import ast
import collections
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_ort import _private as p
from torch_ort._tracing.assumptions import Shapes

pytestmark = pytest.mark.every_version
aten = torch.ops.aten
PRIVATE = Path(p.__file__)
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in PRIVATE.parent.rglob("*.py")}
# Those that PyTorch defines for a subclass or a plug-in to use, and those of other libraries.
NOT_PYTORCHS = {
    "device_plugin.py": {"_internal"},
    "lightning.py": {"_accelerator_connector", "_parallel_devices", "_root_device"},
    "hf_accelerate.py": {"_name_", "_value_", "_value2member_map_"},
    "hf_generation.py": {"_compile_all_devices"},
    "hf_trainer.py": {"_n_gpu"},
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and re.match(r"torch\b", node.module):
            yield from filter(is_private, [*node.module.split("."), *(x.name for x in node.names)])
        elif isinstance(node, ast.Import):
            modules = (x.name.split(".") for x in node.names if re.match(r"torch\b", x.name))
            yield from (part for parts in modules for part in parts if is_private(part))
        elif isinstance(node, ast.Attribute) and not ast.unparse(node.value).endswith("aten"):
            yield from filter(is_private, [node.attr])


def test_no_other_module_has_a_private_name():
    nodes = [x for path, tree in SOURCES.items() if path != PRIVATE for x in ast.walk(tree)]
    ours = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    ours |= {x.target.id for x in nodes if isinstance(getattr(x, "target", None), ast.Name)}
    stores = (x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
    ours |= {x.attr for x in stores if ast.unparse(x.value) == "self"}
    ours |= {"_asdict", "_replace", "_getframe"}  # of Python itself
    found = {
        (path.name, name)
        for path, tree in SOURCES.items()
        for name in set(private_names_in(tree)) - ours - NOT_PYTORCHS.get(path.name, set())
        if path != PRIVATE
    }
    assert found == set()


def test_each_name_is_used_and_has_a_test():
    body = SOURCES[PRIVATE].body
    imports = (x for x in body if isinstance(x, ast.ImportFrom) and re.match(r"torch\b", x.module))
    names = {x.asname or x.name for each in imports for x in each.names} - {"Tensor", "fx", "nn"}
    names |= {x.name for x in body if isinstance(x, ast.FunctionDef)} | p.ON_DEMAND.keys()
    names = {name for name in names if not name.startswith("_")} | {"MODULE_STATE"}
    used = {
        alias.name
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module == p.__name__
        for alias in node.names
    }
    assert names - used <= {"TracingContext"}
    assert names - set(re.findall(r"\bp\.(\w+)", Path(__file__).read_text("utf-8"))) == set()


def dynamic(size=6):
    shapes = Shapes()
    return shapes.fake_mode(), shapes.size(size)


def test_the_device_is_registered_under_its_name():
    assert p.outside_device_name() == "ort"
    with pytest.raises(RuntimeError, match="already been registered"):
        p.register_device_module("ort", torch.ort)
    with torch.autocast("ort"), p.without_device_autocast():
        x = torch.ones(2, 2, device="ort")
        assert (x @ x).dtype == torch.float32


def test_flex_attention_and_the_fast_path_check_the_device_in_these_functions():
    from torch.nn.attention import flex_attention

    assert p.FLEX_DEVICE_CHECK in flex_attention.flex_attention.__code__.co_names
    assert p.FAST_PATH_DEVICE_CHECK in inspect.getsource(nn.MultiheadAttention.forward)
    assert p.flex_attention_op is torch.ops.higher_order.flex_attention
    kernels = dict(p.flex_attention_op.py_kernels)
    p.implement_flex_attention(print)  # the claim has given it its kernels already
    assert p.flex_attention_op.py_kernels == kernels
    assert p.DispatchKey.AutogradPrivateUse1 in kernels


def test_plain_compile_calls_the_inductor_wrapper(monkeypatch):
    monkeypatch.setattr(p.InductorBackend, "__call__", lambda *_, **__: lambda x: [x * 5])
    torch.compiler.reset()
    assert torch.compile(lambda x: x + 1)(torch.ones(1)) == 5


def test_ops_describe_themselves():
    add = aten.add_.Tensor
    assert isinstance(add, p.OpOverload) and "aten::add_.Tensor" in p.all_op_names()
    assert isinstance(torch.ops.higher_order.cond, p.HigherOrderOperator)
    assert [x.name for x in p.schema_of(add).arguments] == ["self", "other", "alpha"]
    assert p.schema_of(add).is_mutable and p.schema_of(add).arguments[2].default_value == 1
    assert (p.op_name(aten.add), p.op_name(torch.add)) == ("aten::add", None)
    assert p.fma(torch.tensor(2.0), torch.tensor(3.0), torch.tensor(4.0)) == 10
    assert aten.hardswish.default in p.core_decompositions()
    assert list(p.get_decompositions([aten._log_softmax.default])) == [aten._log_softmax.default]


def test_a_chunked_loss_is_summed_in_float32():
    methods = p.choosing_loss_precision()
    assert len(methods) == hasattr(F, "linear_cross_entropy")
    for owner, name in methods:
        chosen = getattr(owner(), name)(8, 4, 16, torch.bfloat16, torch.device("ort"))
        assert chosen.acc_dtype == torch.float32


def test_modes_can_be_entered_and_bypassed():
    seen = []

    class Ops(p.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x, key = torch.ones(2, 2), p.DispatchKey.CompositeImplicitAutograd
    with Ops(), Functions(), p.DisableTorchFunction():
        p.call_kernel(aten.linear.default, key, x, x)
        with p.without_dispatch_modes():
            x.sin()
    assert seen == [aten.t.default, aten.mm.default]
    with Functions():
        nn.utils.rnn.pack_padded_sequence(x, [2, 1])
    assert p.pack_padded_sequence in seen


def test_tensors_describe_themselves():
    x = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert p.base_of(x[0]) is x is p.base_of(x)
    assert p.suggest_memory_format(x) == torch.channels_last
    assert p.clone_preserve_strides(x[..., ::2]).stride() == x[..., ::2].stride()
    assert p.write_count(x) + 1 == p.write_count(x.add_(1))
    assert p.tensor_from_pieces([torch.tensor(1.0), 2.0]).tolist() == [1, 2]
    assert not p.is_transformed(x) and not p.is_traceable_wrapper_subclass(x)
    for transform in torch.vmap, torch.func.functionalize:
        assert transform(lambda x: x * p.is_transformed(x))(torch.ones(1)) == 1
        assert transform(lambda x: x * p.is_transforming())(torch.ones(1)) == 1
    assert not p.is_transforming()
    with pytest.raises(RuntimeError, match="the cause"):
        p.check(False, lambda: "the cause")


def test_a_write_takes_the_copy_on_write_mark_away_and_moves_nothing():
    x = torch.ones(3)
    address = x.data_ptr()
    assert not p.is_unwritten(x) and p.watch_for_writes(x)
    assert x.float().sum() == 3 and p.is_unwritten(x)
    x.data.add_(1)
    assert not p.is_unwritten(x) and x.data_ptr() == address
    assert not p.watch_for_writes(x.share_memory_())


def test_autograd_numbers_its_nodes_and_starts_each_pass_in_one_place(monkeypatch):
    x, first, seen = torch.ones(1, requires_grad=True), p.next_sequence_number(), []
    y = x * 2
    assert p.sequence_number(y.grad_fn) == first
    p.keep_hooks_in(y, hooks := collections.OrderedDict())
    y.register_hook(torch.neg)
    assert [*hooks.values()] == [torch.neg]
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    p.before_backward_passes(lambda roots, inputs: seen.append((roots[0] is y, inputs[0] is x)))
    assert torch.autograd.grad(y, x, retain_graph=True)[0] == -2
    y.backward(inputs=[x])
    assert seen == [(True, True)] * 2


def test_a_module_keeps_its_state_in_these():
    norm, twin = nn.Sequential(nn.BatchNorm1d(2)), nn.Module()
    norm.register_buffer("passing", torch.ones(1), persistent=False)
    p.own_parameters(norm)["a.b"] = nn.Parameter(torch.ones(1))
    p.own_buffers(norm)["c.d"] = torch.ones(1)
    assert isinstance(p.own_modules(norm)["0"], p.NormWithStatistics)
    assert isinstance(nn.InstanceNorm2d(2), p.NormWithStatistics)
    vars(twin).update({name: vars(norm)[name] for name in p.MODULE_STATE})
    assert {"a.b", "c.d", "0.weight"} < twin.state_dict().keys() == norm.state_dict().keys()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.torch.jit")
def test_a_script_method_leads_to_its_module():
    traced = torch.jit.trace(nn.Linear(2, 2), torch.ones(2))
    assert p.module_of(traced.forward).weight is traced.weight


def test_containers_are_flattened():
    tree = {"a": [1, 2.0], "b": (3,)}
    leaves, structure = p.tree_flatten(tree)
    assert leaves == p.tree_leaves(tree) == [1, 2.0, 3]
    assert p.tree_unflatten(leaves, structure) == tree == p.tree_map(abs, tree)
    assert p.tree_map_only(float, str, tree)["a"] == [1, "2.0"]
    assert p.tree_any_only(float, bool, tree) and p.container_kind(object()) is None
    kind = p.container_kind(tree)
    assert kind.unflatten_fn(*kind.flatten_fn(tree)) == tree
    assert [key.key for key, _ in kind.flatten_with_keys_fn(tree)[0]] == ["a", "b"]


def test_fake_tensors_refuse_to_be_read():
    with p.FakeTensorMode():
        x = torch.ones(3)
        with p.unset_fake_temporarily():
            assert p.is_fake(x) and not p.is_fake(torch.ones(3))
        with pytest.raises(p.DataDependentOutputException):
            x.sum().item()
        with pytest.raises(p.DynamicOutputShapeException):
            x.nonzero()


def test_a_trace_is_functional_and_takes_real_tensors():
    real, call = torch.ones(3), nn.Module.__call__

    def function(x):
        assert type(x) is p.FunctionalTensor and p.is_functionalizing()
        assert nn.Module.__call__ is call
        return x.clone().add_(real)

    functional = p.dispatch_functionalize(function, p.FunctionalTensorMode())
    graph = p.trace_symbolically(lambda x: functional(x), {}, torch.fx.Graph, torch.ones(3)).graph
    assert aten.add.Tensor in [node.target for node in graph.nodes]
    assert not p.is_functionalizing()


def test_what_export_sets_while_it_traces():
    fake_mode, rows = dynamic()
    with p.exporting(), p.unchecked_distributions():
        assert torch.compiler.is_exporting() and torch.compiler.is_compiling()
        torch.distributions.Normal(0.0, -1.0)
    larger = p.symbolic_extreme(rows, 4, real_callable=max, tensor_callable=torch.maximum)
    assert isinstance(larger, torch.SymInt) and not rows.node.shape_env.guards
    with fake_mode, p.SymbolicArguments():
        assert torch.tensor([rows]).shape == (1,) and not rows.node.expr.is_number
    with fake_mode, p.pooled_sizes_from(lambda *_: 7):
        assert F.avg_pool2d(torch.empty(1, rows, rows), 2).shape == (1, 7, 7)
    with fake_mode, p.reshaping_to_given_sizes():
        assert str(torch.empty(rows, 4).view(2, rows, 2).size(2)) == "2"


def test_a_release_with_one_flag_for_all_threads_is_told_per_thread(monkeypatch):
    monkeypatch.delattr(torch.compiler, "_session_flags", raising=False)
    with p.exporting(), ThreadPoolExecutor(1) as pool:
        assert torch.compiler.is_exporting() and torch.compiler.is_compiling()
        assert not pool.submit(lambda: torch.compiler.is_compiling()).result()


def test_plain_cpu_ops_leave_no_guard_and_no_private_op():
    fake_mode, rows = dynamic()
    with fake_mode:
        images, weight = torch.empty(rows, 2, 4, 4), torch.empty(2, 2, 1, 1)
    lstm = nn.LSTM(2, 2).requires_grad_(False)
    with p.plain_cpu_ops():
        with fake_mode:
            F.conv2d(images, weight)
        graph = p.trace_symbolically(lambda x: lstm(x), {}, torch.fx.Graph, torch.ones(1, 1, 2))
    assert not rows.node.shape_env.guards and "mkldnn" not in graph.code


def test_dynamo_compiles_under_its_lock_unless_it_is_turned_off():
    held = []

    def backend(module, _inputs):
        held.append(p.compile_lock._is_owned())
        return module

    torch.compiler.reset()
    function = torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)
    with p.without_dynamo():
        assert function(torch.ones(1)) == 2 and held == []
    assert function(torch.ones(1)) == 2 and held == [True]


def test_symbolic_sizes():
    _, rows = dynamic()
    shapes, symbol = rows.node.shape_env, rows.node.expr
    assert p.ConstantSource("name") == p.ConstantSource("name") and isinstance(shapes, ShapeEnv)
    assert isinstance((rows // 2).node.expr, p.size_functions.FloorDiv)
    assert p.bound_sympy(symbol + 1, {symbol: p.ValueRanges(2, p.int_oo)}).lower == 3
    assert p.static_value(shapes, sympy.Eq(symbol, 1)) is sympy.false
    assert p.static_value(shapes, sympy.Eq(symbol, 5)) is None
    assert rows == 6 and (rows.node.expr, p.first_expression(rows)) == (6, symbol)


def test_only_guards_that_choose_strides_are_harmless():
    shapes = Shapes()
    rows, columns = shapes.size(6), shapes.size(9)
    with shapes.fake_mode():
        x = torch.empty(rows * columns)
        x.as_strided([4, rows], [columns, 1]).sin().reshape(-1)
    count = len(shapes.guards)
    assert shapes.guards.harmless and not p.is_choosing_strides(shapes, None)
    assert columns % 2 == 1 and len(shapes.guards) > count > max(shapes.guards.harmless)


@pytest.mark.parametrize("partition", ["default_partition", "min_cut_partition"])
def test_what_aot_autograd_hands_to_a_compiler(partition):
    seen = {}

    def function(x, total):
        total.add_(1)
        return x.sin().cos() * 2

    def split(joint, *arguments, **keywords):
        results = joint.graph.output_node().meta["desc"]
        written = [x.mutated_input for x in results if isinstance(x, p.InputMutation)]
        seen["written"] = [
            x.meta["desc"] in written for x in joint.graph.find_nodes(op="placeholder")
        ]
        late = {x.target for x in joint.graph.nodes if p.is_backward(x)}
        assert aten.neg.default in late and aten.add.Tensor not in late
        seen["code"] = [code.co_name for code in p.traced_code()]
        cut = {"default_partition": p.default_partition, "min_cut_partition": p.min_cut_partition}
        return cut[partition](joint, *arguments, **keywords)

    def forward(module, _inputs):
        p.keep_saved_tensors()
        assert not p.TracingContext.get().fw_metadata.bw_donated_idxs
        return make_boxed_func(module)

    def backward(module, _inputs):
        seen["tangents"] = sum(map(p.is_tangent, module.graph.find_nodes(op="placeholder")))
        return make_boxed_func(module)

    torch.compiler.reset()
    backend = p.aot_autograd(fw_compiler=forward, bw_compiler=backward, partition_fn=split)
    with (
        p.aot_config.patch(cse=False, backward_pass_autocast="off"),
        p.dynamo_config.patch(recompile_limit=64, skip_nnmodule_hook_guards=False),
    ):
        y = torch.compile(function, backend=backend)(torch.ones(2).requires_grad_(), torch.ones(1))
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert (sum(seen["written"]), seen["tangents"], seen["code"]) == (1, 1, ["function"])
    assert p.aot_function(torch.neg, lambda module, _: make_boxed_func(module))(y.detach()).equal(
        -y
    )


def test_dynamos_errors():
    def declining(*_):
        raise p.dynamo_errors.SkipFrame("declined")

    torch.compiler.reset()
    assert torch.compile(lambda x: x + 1, backend=declining)(torch.ones(1)) == 2
    with pytest.raises(p.dynamo_errors.Unsupported):
        torch.compile(lambda x: print(x), backend="eager", fullgraph=True)(torch.ones(1))
    assert p.dynamo_config.compiled_autograd is False


def test_a_tensor_without_memory_takes_that_of_another():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, _types, arguments=(), keywords=None):
            return p.follow_view_in_place(op, arguments, keywords or {}, real)

    x, real = p.tensor_without_memory(Hollow, torch.empty(2, 3).T, "cpu"), torch.ones(2, 3)
    p.take_memory(x, real)
    assert (x.shape, x.stride(), x.data_ptr(), x._version) == ((3, 2), (1, 3), real.data_ptr(), 0)
    assert (x.t_().shape, x.stride()) == ((2, 3), (3, 1))


def test_an_example_size_leaves_no_guard():
    shapes = ShapeEnv()
    x = p.FakeTensorMode(shape_env=shapes).from_tensor(torch.ones(5))
    sizes = x.size(0), 7, shapes.create_unbacked_symint()
    assert ([*map(p.example_size, sizes)], shapes.guards) == ([5, 7, 0], [])


def test_the_names_of_process_groups():
    c10d = torch.distributed.distributed_c10d
    assert {"backend", "device_id"} < {*inspect.signature(getattr(c10d, p.GROUP_MAKER)).parameters}
    assert callable(getattr(c10d.ProcessGroup, p.GROUP_BATCH_END))
    c10d.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        group, cpu = c10d.group.WORLD, torch.device("cpu")
        p.share_backend(group, cpu, None)
        assert group._get_backend(torch.device("ort")) is group._get_backend(cpu)
    finally:
        c10d.destroy_process_group()
    assert isinstance(p.dynamo_config.ignore_logging_functions, set)


def test_a_change_of_a_module_shows_in_the_version_of_a_dict():
    module = nn.Linear(1, 1)
    for owner, change in [
        (vars(module), module.eval),
        (p.own_parameters(module), lambda: setattr(module, "bias", None)),
        (module._forward_hooks, lambda: module.register_forward_hook(print)),
    ]:
        before = p.dict_version(owner)
        assert p.dict_version(owner) == before
        change()
        assert p.dict_version(owner) != before
    assert p.hooks_of(module) == [print] and vars(module).keys() > p.IDLE_MODULE_STATE


def test_a_tensors_hooks_can_be_compared():
    x, seen = torch.ones(1, requires_grad=True), set()
    for change in (id, x.register_hook, x.register_hook, x.register_post_accumulate_grad_hook):
        change(print)
        seen.add(p.gradient_hooks(x))
    assert len(seen) == 4


def test_modes_and_hooks_that_see_every_call_are_found():
    assert p.function_modes() == () and not any(p.GLOBAL_MODULE_HOOKS)
    with torch.device("meta"), nn.modules.module.register_module_forward_hook(print):
        assert p.function_modes() == (torch.device("meta"),) and any(p.GLOBAL_MODULE_HOOKS)
        with torch.overrides.BaseTorchFunctionMode():
            assert p.function_modes() is None


def test_a_pickled_graph_keeps_its_symbolic_values():
    traced = make_fx(lambda x: x.t()[1:], tracing_mode="symbolic")(torch.ones(3, 4))
    values = [
        graph.output_node().args[0].meta["val"]
        for graph in (traced.graph, p.unpickle_graph(p.pickle_graph(traced)).graph)
    ]
    assert len({str((x.shape, x.stride(), x.storage_offset())) for x in values}) == 1
    assert isinstance(values[1].size(0), torch.SymInt)


def test_what_a_backend_with_stored_graphs_provides():
    assert {"prepare_for_serialization", "post_compile"} < vars(p.OutputCode).keys()
    assert p.SerializableCompiler(p.OutputCode, max)(1, 2) == 2
    assert issubclass(p.SerializableAOT, p.SerializableCallable)
    assert isinstance(p.inductor_config.unsafe_marked_cacheable_functions, dict)
