"""One test for each private interface of torch, so that a release that changes one fails by its name."""

import ast
import inspect
import logging
import operator
import re
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import torch_compat as compat

aten = torch.ops.aten
ROOT = Path(__file__).parents[2]
SOURCES = [
    path
    for folder in ("tuner", "records", "schedules", "search_space")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if not {"torch_compat", "site-packages"} & set(path.relative_to(ROOT).parts)
]

# The arguments that lowerings and rules take, by place and by name.
SIGNATURES = {
    "aten_adaptive_avg_pool2d": "self output_size",
    "aten_assert_tensor_metadata": "a size stride dtype device layout",
    "aten_conj": "self",
    "aten_conj_physical": "self",
    "aten_fused_rms_norm": "input normalized_shape weight eps",
    "aten_int_mm": "self mat2",
    "aten_local_scalar_dense": "self",
    "aten_log_softmax": "self dim half_to_float",
    "aten_native_batch_norm_legit": "input weight bias running_mean running_var training momentum eps",
    "aten_native_batch_norm_legit_no_training": "input weight bias running_mean running_var momentum eps",
    "aten_neg_view": "self",
    "aten_safe_softmax": "self dim dtype",
    "aten_scaled_dot_product_flash_attention_for_cpu": "query key value dropout_p is_causal attn_mask scale",
    "aten_softmax": "self dim half_to_float",
    "aten_sparse_sum": "self",
    "aten_to_copy": "self dtype layout device pin_memory non_blocking memory_format",
    "aten_unsafe_index": "self indices",
    "aten_unsafe_view": "self size",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_operator_keeps_its_arguments(name):
    packet = getattr(compat, name)
    overload = getattr(packet, "default" if "default" in packet.overloads() else packet.overloads()[0])
    assert " ".join(argument.name for argument in overload._schema.arguments) == SIGNATURES[name]
    assert packet.__name__ == name.removeprefix("aten")


def repeated():
    return torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)


def symbolic_size(hint=5):
    mode = compat.FakeTensorMode(shape_env=compat.ShapeEnv(duck_shape=False))
    context = compat.StatelessSymbolicContext(dynamic_sizes=[compat.DimDynamic.DYNAMIC])
    return mode.from_tensor(torch.empty(hint), symbolic_context=context).shape[0]


def within(context, question):
    with context:
        return question()


def through_aot(function, compiler, *inputs):
    def backend(module, examples):
        return compat.aot_autograd(inference_compiler=compiler, fw_compiler=compiler)(module, examples)

    torch.compiler.reset()
    with torch.no_grad():
        return torch.compile(function, backend=backend, fullgraph=True)(*inputs)


def with_hook(register):
    module = torch.nn.Identity()
    register(module, print)
    return module


def compiled_in_place():
    module = torch.nn.Identity()
    module.compile(backend="eager")
    return module


def check_without_function_modes():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return 2 * function(*args, **kwargs or {})

    x = torch.ones(3)
    with Doubling():
        return (x.numel(), within(compat.without_function_modes(), x.numel)) == (6, 3)


def check_aot_autograd():
    graphs = []
    result = through_aot(
        lambda x: x + 1, lambda graph, _: graphs.append(graph) or compat.make_boxed_func(graph.forward), torch.ones(2)
    )
    return result.tolist() == [2, 2] and aten.add.Tensor in [node.target for node in graphs[0].graph.nodes]


def check_boxed():
    result = through_aot(lambda x: x + 1, lambda graph, _: compat.boxed(lambda xs: [xs[0] * 7]), torch.ones(2))
    return result.tolist() == [7, 7]


def check_weight_positions():
    shapes = []

    def compiler(graph, inputs):
        shapes.extend(tuple(inputs[n].shape) for n in compat.weight_positions())
        return compat.make_boxed_func(graph.forward)

    through_aot(torch.nn.Sequential(torch.nn.Linear(2, 3)), compiler, torch.ones(4, 2))
    return sorted(shapes) == [(3,), (3, 2)]


def check_backend_failure():
    with pytest.raises(Exception, match="division") as caught:
        torch.compile(lambda x: x + 2, backend=lambda *_: 1 / 0)(torch.ones(2))
    return isinstance(caught.value, compat.BackendCompilerFailed)


def check_is_compiling_not_exporting():
    class Asks(torch.nn.Module):
        def forward(self, x):
            return x + 1 if compat.is_compiling_not_exporting() else x - 1

    x = torch.zeros(1)
    exported = torch.export.export(Asks(), (x,), strict=True).module()
    models = Asks(), torch.compile(Asks(), backend="eager", fullgraph=True), exported
    return [model(x).item() for model in models] == [-1, 1, -1]


def check_is_recording():
    answers = []
    compat.make_fx(lambda x: answers.append(compat.is_recording()) or x + 1)(torch.ones(1))
    return answers == [True] and within(compat.FakeTensorMode(), compat.is_recording) and not compat.is_recording()


def check_is_jit_tracing():
    answers = set()
    if hasattr(torch.jit, "trace"):  # newer releases have no such tracer
        with warnings.catch_warnings(action="ignore"):
            torch.jit.trace(lambda x: answers.add(compat.is_jit_tracing()) or x + 1, torch.ones(1), check_trace=False)
    return False not in answers and compat.is_jit_tracing() is False


def check_overload_of():
    @torch.library.custom_op("tilewright_test::compat", mutates_args=())
    def custom(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    return compat.overload_of(custom) is torch.ops.tilewright_test.compat.default and compat.overload_of(len) is len


def check_quiet_tracing():
    names = ("torch._subclasses.fake_tensor", "torch.export._trace")
    loggers = [logging.getLogger(name) for name in names]
    own = [__import__(name, fromlist=["log"]).log for name in names]
    quiet = within(compat.quiet_tracing(), lambda: all(logger.disabled for logger in own))
    return quiet and not any(logger.disabled for logger in loggers)


def check_free_unbacked_symbols():
    unknown = compat.ShapeEnv().create_unbacked_symint()
    return compat.free_unbacked_symbols(unknown) and not compat.free_unbacked_symbols(symbolic_size())


def check_trace_symbolically():
    real = torch.ones(1)
    return "aten.add" in compat.trace_symbolically(lambda x: x + real, {})(torch.ones(2)).code


def check_own_state():
    class Layer(compat.OwnState, torch.nn.Module):
        def _saved_state(self):
            return {"own": torch.ones(1)}

        def _load_state(self, state, prefix, missing, unexpected, errors):
            unexpected.remove(prefix + "own")
            missing.append(f"{prefix}{state[prefix + 'own'].item()}")

    model = torch.nn.Sequential(Layer())
    return tuple(model.load_state_dict({**model.state_dict(), "0.stray": 1}, strict=False)) == (["0.1.0"], ["0.stray"])


def check_observing():
    def operators(decomposed):
        found = []
        with compat.observing(lambda target, *_: found.append(target.overloadpacket), decomposed):
            F.interpolate(x, scale_factor=1.5)
        return found

    x = torch.ones(1, 1, 2, 2)
    return operators(False) == [aten.upsample_nearest2d] and aten.arange in operators(True)


def check_storage_holders():
    weight = torch.ones(2)
    alone, array = compat.storage_holders(weight), weight.numpy()
    return (alone, compat.storage_holders(weight), len(array)) == (1, 2, 2) and not weight.untyped_storage().resizable()


def check_swap_tracing_options():
    before = compat.swap_tracing_options()
    during = compat.dynamo_config.specialize_float, compat.shape_config.use_duck_shape
    return compat.swap_tracing_options(before) == (True, False, False) and during == (True, False) != before[::2]


def check_around_compilation():
    """It runs in a process of its own, since it cannot be undone."""
    code = """
import torch
from tilewright import torch_compat
heard = []
class Outer:
    __enter__ = lambda self: heard.append(torch.compiler.is_compiling())
    __exit__ = lambda self, *_: heard.append("left")
torch_compat.around_compilation(Outer())
double = torch.compile(lambda x: x * 2, backend=lambda graph, _: heard.append("traced") or graph)
_, first, _ = double(torch.ones(2)), list(heard), double(torch.ones(2))
assert heard == first and heard[:3] == [False, "traced", "left"], heard
"""
    return subprocess.run([sys.executable, "-c", code]).returncode == 0


def check_reorder_graphs_on_use():
    """Both graphs fit the last call, and the older one gets it."""
    compat.reorder_graphs_on_use(False)
    numbers = iter(range(2))
    fast = torch.compile(lambda x: x * 2, backend=lambda *_: lambda *_, n=next(numbers): [torch.tensor(n)])  # noqa: B008
    return [fast(torch.ones(size)).item() for size in (2, 3, 2)] == [0, 1, 0]


def check_compile_apart():
    """A call that ends in another thread, between this one's two graphs, does not hide the second."""

    def halves(x, between):
        x = x + 1
        between()
        return x * 2

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compiler.disable
    def between():
        if threading.current_thread() is other:
            entered.set()
            leave.wait(60)
        elif other.is_alive():
            leave.set()
            other.join()

    graphs, entered, leave, x = [], threading.Event(), threading.Event(), torch.ones(2)
    other = threading.Thread(target=lambda: fast(x, between))
    (fast := compat.compile_apart(halves, backend=backend))(x, between)
    other.start()
    entered.wait(60)
    fast(x, between)
    shared = len(graphs)
    torch.compile(halves, backend=backend, recompile_limit=1)(x, between)
    return (shared, len(graphs)) == (2, 4)


def check_adding_to_a_trace():
    def function(x):
        fake = compat.fake_behind(x)
        twin, node = compat.fake_like(fake), compat.traced_graph() and compat.node_of(fake)
        compat.set_node(twin, compat.append_node(compat.traced_graph(), aten.neg.default, (node,), {}))
        memories = [compat.fake_memory(compat.fake_behind(each)) for each in (x, x[1:], x + 1)]
        seen.extend((compat.fake_behind(fake), twin is fake, memories.count(memories[0])))
        return [compat.as_functional(twin) * 2]

    seen = []
    with compat.FakeTensorMode(shape_env=compat.ShapeEnv()):
        example = torch.empty(3)
    module, _ = compat.trace_functionally(function, [example])
    return seen == [None, False, 2] and module(torch.ones(3))[0].tolist() == [-2] * 3 and not compat.traced_graph()


def check_lazy_size_nodes():
    def function(x):
        with compat.lazy_size_nodes():
            _ = x.shape[0] * 3
        return x + 1

    return len(compat.make_fx(function, tracing_mode="symbolic")(torch.ones(4)).graph.nodes) == 3


def check_lazy_graph_module():
    module = compat.lazy_graph_module(torch.nn.Module(), graph := torch.fx.symbolic_trace(lambda x: x + 1).graph)
    graph.find_nodes(op="call_function", target=operator.add)[0].target = operator.sub
    return module(1) == 0


def check_fake_layout():
    with compat.FakeTensorMode():
        x, others = torch.empty(4, 6)[1:], (torch.tensor(1.0), torch.empty(2, dtype=torch.cfloat).conj())
        transposed = x.t()
    found = compat.fake_layout(x, x) == (torch.float32, torch.device("cpu"), False, (3, 6, 6, 1, 6))
    unknown = [compat.fake_layout(each, each) for each in (*others, torch.ones(2))]
    return found and not any(unknown) and compat.fake_layout(x, transposed) is None


def check_tracing_settings():
    attention = torch.nn.attention
    contexts = torch.no_grad(), torch.autocast("cpu"), attention.sdpa_kernel(attention.SDPBackend.MATH)
    contexts += (torch.device("meta"),)
    return len({compat.tracing_settings(), *(within(each, compat.tracing_settings) for each in contexts)}) == 5


def check_reporting_layout_calls():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append((compat.torch_function_name(function), id(args[0])))
            return function(*args, **kwargs or {})

    def function(x):
        with compat.reporting_layout_calls(), Watching():
            assert x.to_dense().layout == torch.strided
        assert seen == [("to_dense", id(x)), ("layout", id(x))]
        return [x]

    before = dict(vars(compat.FunctionalTensor))
    with compat.FakeTensorMode(shape_env=compat.ShapeEnv()):
        x = torch.empty(3)
    compat.trace_functionally(function, [x])
    return vars(compat.FunctionalTensor) == before


def check_torch_function_name():
    functions = (aten.neg.default, F.gelu, F.softmax, torch.sin, torch.Tensor.cos, torch.Tensor.__pow__, operator.mul)
    functions += (torch.Tensor.shape.__get__, check_fake_layout)
    names = ["neg", "gelu", "softmax", "sin", "cos", "pow", "mul", "shape", None]
    return list(map(compat.torch_function_name, functions)) == names


def check_is_tracing_this_thread():
    def backend(graph, _):
        with ThreadPoolExecutor(1) as pool:
            seen.extend([compat.is_tracing_this_thread(), pool.submit(compat.is_tracing_this_thread).result()])
        return graph

    seen = []
    traced = torch.compile(lambda x: x + compat.is_tracing_this_thread(), backend=backend)(torch.zeros(()))
    return traced.item() == 1 and seen == [True, False] and not compat.is_tracing_this_thread()


def check_copy_on_write():
    """A read leaves the mark, and a write through `.data` takes it away."""
    weight = torch.ones(4)
    compat.lazy_clone(weight.data)
    weight.sum()
    marked = compat.read_only_address(weight) and compat.is_copy_on_write(weight)
    weight.data.add_(1)
    return marked and not compat.is_copy_on_write(weight)


def check_version():
    x = torch.ones(2)
    with pytest.raises(RuntimeError):
        compat.version(within(torch.inference_mode(), x.clone))
    return compat.version(x) + 1 == compat.version(x.add_(1))


def check_mkl():
    if not torch.backends.mkl.is_available():
        pytest.skip("torch was built without MKL")
    x, w = torch.ones(2, 4), torch.ones(3, 4)
    return torch.equal(compat.mkl_linear.default(x, compat.mkl_pack(w, 2), w, None, 2), x @ w.T)


def check_onednn_linear():
    x, w = torch.ones(2, 4), torch.ones(3, 4)
    return torch.equal(compat.onednn_linear.default(x, compat.onednn_pack_linear(w, 2), None, "none", [], ""), x @ w.T)


def check_onednn_convolution():
    x, w, settings = torch.ones(1, 2, 4, 4), torch.ones(3, 2, 3, 3), ([0, 0], [1, 1], [1, 1], 1)
    packed = compat.onednn_pack_convolution(w, *settings, list(x.shape))
    return torch.equal(compat.onednn_convolution.default(x, packed, None, *settings, "none", [], ""), F.conv2d(x, w))


def check_int4():
    """They run only on a GPU, so only their shapes are checked."""
    with compat.FakeTensorMode():
        packed = compat.int4_pack(torch.empty(8, 64, dtype=torch.uint8), 8)
        x, notes = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((2, 128), (4, 8, 2)))
        return compat.int4_mm(x, packed, 32, notes).shape == (2, 8)


def check_per_channel_quantized():
    with warnings.catch_warnings(action="ignore"):
        scales = torch.tensor([0.5], dtype=torch.float64)
        weight = compat.per_channel_quantized(torch.tensor([[4]], dtype=torch.int8), scales, scales.long(), 0)
        return weight.dequantize().item() == 2


def patches(config, **settings):
    return within(config.patch(**settings), lambda: {name: getattr(config, name) for name in settings}) == settings


def check_trace_functionally():
    seen = []

    def function(x, y):
        x.add_(y)
        with compat.untraced():
            seen.append(torch.ones(2).sum().item())
        seen.extend((len(compat.traced_graph().nodes) > 2, torch.compiler.is_compiling()))
        return [y * 2]

    with compat.FakeTensorMode(shape_env=compat.ShapeEnv()):
        inputs = [torch.empty(3), torch.empty(3)]
    module, updated = compat.trace_functionally(function, inputs)
    results = module(x := torch.zeros(3), torch.ones(3))
    return (seen, updated, [int(each.sum()) for each in (*results, x)]) == ([2, True, True], [0], [6, 3, 0])


def check_watch_questions():
    mode, heard = compat.FakeTensorMode(shape_env=compat.ShapeEnv()), []
    size = mode.from_tensor(torch.empty(5), static_shapes=False).shape[0]
    compat.watch_questions(mode.shape_env, lambda question, answer: heard.append((question.rhs, bool(answer))))
    return [bool(size > 1), bool(size > 9), bool(size > 9)] and heard == [(1, True), (9, False), (9, False)]


def int8_ones(*shape):
    return torch.ones(shape, dtype=torch.int8)


CHECKS = {
    "OperatorBase": lambda: isinstance(aten.add.Tensor, compat.OperatorBase) and isinstance(compat.OperatorBase, type),
    "OpOverload": lambda: [isinstance(x, compat.OpOverload) for x in (aten.add.Tensor, aten.add)] == [True, False],
    "OpOverloadPacket": lambda: isinstance(aten.add, compat.OpOverloadPacket),
    "pytree": lambda: (
        compat.pytree.tree_unflatten(*compat.pytree.tree_flatten({"a": (1, [2])})) == {"a": (1, [2])}
        and compat.pytree.tree_leaves(compat.pytree.tree_map_only(int, str, (1, [2.0]))) == ["1", 2.0]
        and compat.pytree.tree_structure((1, 2)) == compat.pytree.tree_structure((3, 4))
    ),
    "coo_indices": lambda: compat.coo_indices(repeated()).tolist() == [[1, 1]],
    "coo_values": lambda: compat.coo_values(repeated()).tolist() == [2, 3],
    "stored_count": lambda: compat.stored_count(repeated()) == 2,
    "SPARSE_READERS": lambda: all(getattr(repeated(), name)() is not None for name in compat.SPARSE_READERS),
    "mkldnn_layout": lambda: torch.ones(1).to_mkldnn().layout == compat.mkldnn_layout,
    "is_jit_tracing": check_is_jit_tracing,
    "dispatch_mode_count": lambda: (
        (compat.dispatch_mode_count(), within(compat.FakeTensorMode(), compat.dispatch_mode_count)) == (0, 1)
    ),
    "dispatch_mode": lambda: within(compat.FakeTensorMode(), lambda: compat.dispatch_mode(compat.DispatchModeKey.FAKE)),
    "DispatchModeKey": lambda: compat.DispatchModeKey.FAKE != compat.DispatchModeKey.PROXY,
    "FakeTensorMode": lambda: (mode := compat.FakeTensorMode()).from_tensor(torch.ones(2)).fake_mode is mode,
    "unset_fake_temporarily": lambda: within(
        compat.FakeTensorMode(), lambda: within(compat.unset_fake_temporarily(), lambda: torch.ones(1).item() == 1)
    ),
    "detect_fake_mode": lambda: (
        (mode := compat.FakeTensorMode()) is compat.detect_fake_mode([mode.from_tensor(torch.ones(2))])
    ),
    "enable_python_dispatcher": lambda: within(
        compat.enable_python_dispatcher(),
        lambda: torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher),
    ),
    "core_aten_decompositions": lambda: aten.silu.default in compat.core_aten_decompositions(),
    "get_decompositions": lambda: aten.hardtanh.default in compat.get_decompositions([aten.hardtanh]),
    "make_fx": lambda: "aten.neg" in compat.make_fx(lambda x: -x)(torch.ones(1)).code,
    "trace_symbolically": check_trace_symbolically,
    "trace_on_values": lambda: compat.trace_on_values(lambda x: x * x.item())(torch.tensor(3))(torch.tensor(2)) == 6,
    "ShapeEnv": lambda: (size := symbolic_size()).node.shape_env.guards == [] and size.node.hint == 5,
    "DimDynamic": lambda: isinstance(symbolic_size(), torch.SymInt),
    "StatelessSymbolicContext": lambda: symbolic_size().node.expr.is_Symbol,
    "free_unbacked_symbols": check_free_unbacked_symbols,
    "statically_known_true": lambda: (
        compat.statically_known_true((n := symbolic_size()) + n == 2 * n) and not compat.statically_known_true(n == 5)
    ),
    "sym_sqrt": lambda: compat.sym_sqrt(9.0) == 3,
    "SYM_SQRT_NAME": lambda: compat.PATHS["sym_sqrt"].replace(":", ".") == compat.SYM_SQRT_NAME,
    "aot_autograd": check_aot_autograd,
    "without_function_modes": check_without_function_modes,
    "make_boxed_func": lambda: compat.make_boxed_func(divmod)([7, 2]) == (3, 1),
    "boxed": check_boxed,
    "compile_session": lambda: (
        within(compat.compile_session(), torch.compiler.is_compiling) and not torch.compiler.is_compiling()
    ),
    "TracingContext": lambda: compat.TracingContext.try_get() is None,
    "weight_positions": check_weight_positions,
    "OptimizedModule": lambda: isinstance(torch.compile(torch.nn.Identity(), backend="eager"), compat.OptimizedModule),
    "uncompiled": lambda: compat.uncompiled(torch.compile(model := torch.nn.Identity(), backend="eager")) is model,
    "is_compiled": lambda: (
        compat.is_compiled(torch.compile(torch.nn.Identity(), backend="eager").forward)
        and not compat.is_compiled(torch.nn.Identity().forward)
    ),
    "BackendCompilerFailed": check_backend_failure,
    "dynamo_config": lambda: patches(compat.dynamo_config, specialize_float=True, skip_nnmodule_hook_guards=False),
    "shape_config": lambda: patches(compat.shape_config, use_duck_shape=False),
    "inductor_config": lambda: patches(compat.inductor_config, freezing=True),
    "has_avx2": lambda: compat.has_avx2() == (" avx2" in Path("/proc/cpuinfo").read_text()),
    "has_vnni": lambda: compat.has_vnni() == (" avx512_vnni" in Path("/proc/cpuinfo").read_text()),
    "cuda_sleep": lambda: list(inspect.signature(compat.cuda_sleep).parameters) == ["cycles"],
    "int_mm": lambda: compat.int_mm(int8_ones(32, 8), int8_ones(8, 8)).unique().tolist() == [8],
    **dict.fromkeys(("int4_pack", "int4_mm"), check_int4),
    "per_channel_quantized": check_per_channel_quantized,
    **dict.fromkeys(("mkl_pack", "mkl_linear"), check_mkl),
    "onednn_has_bfloat16": lambda: isinstance(compat.onednn_has_bfloat16(), bool),
    "onednn_has_float16": lambda: isinstance(compat.onednn_has_float16(), bool),
    **dict.fromkeys(("onednn_pack_linear", "onednn_linear"), check_onednn_linear),
    **dict.fromkeys(("onednn_pack_convolution", "onednn_convolution"), check_onednn_convolution),
    "version": check_version,
    **dict.fromkeys(("lazy_clone", "is_copy_on_write", "read_only_address"), check_copy_on_write),
    "thread_count_function": lambda: compat.thread_count_function()() == torch.get_num_threads(),
    "operator_name": lambda: (compat.operator_name(aten.add.Tensor), compat.operator_name(len)) == ("add", ""),
    "overload_name": lambda: compat.overload_name(aten.add.Tensor) == "Tensor",
    "mutates": lambda: list(map(compat.mutates, (aten.add_.Tensor, aten.add.Tensor, len))) == [True, False, False],
    "overload_of": check_overload_of,
    "PARAMETERS": lambda: list(vars(torch.nn.Linear(1, 1))[compat.PARAMETERS]) == ["weight", "bias"],
    "BUFFERS": lambda: "running_var" in vars(torch.nn.BatchNorm1d(1))[compat.BUFFERS],
    "CHILDREN": lambda: list(vars(torch.nn.Sequential(torch.nn.Identity()))[compat.CHILDREN]) == ["0"],
    "FORWARD_HOOKS": lambda: vars(with_hook(torch.nn.Module.register_forward_hook))[compat.FORWARD_HOOKS],
    "FORWARD_PRE_HOOKS": lambda: vars(with_hook(torch.nn.Module.register_forward_pre_hook))[compat.FORWARD_PRE_HOOKS],
    "COMPILED_CALL": lambda: callable(vars(compiled_in_place())[compat.COMPILED_CALL]),
    "has_forward_hooks": lambda: (
        compat.has_forward_hooks(with_hook(torch.nn.Module.register_forward_pre_hook))
        and not compat.has_forward_hooks(torch.nn.Identity())
    ),
    "OwnState": check_own_state,
    "TorchDispatchMode": lambda: within(compat.TorchDispatchMode(), compat.dispatch_mode_count) == 1,
    "observing": check_observing,
    "storage_holders": check_storage_holders,
    "swap_tracing_options": check_swap_tracing_options,
    "around_compilation": check_around_compilation,
    "is_tracing_this_thread": check_is_tracing_this_thread,
    "reorder_graphs_on_use": check_reorder_graphs_on_use,
    **dict.fromkeys(("fake_behind", "FunctionalTensor", "as_functional", "fake_memory"), check_adding_to_a_trace),
    **dict.fromkeys(("fake_like", "fast_detach", "append_node"), check_adding_to_a_trace),
    **dict.fromkeys(("node_of", "set_node", "ProxyTensor"), check_adding_to_a_trace),
    **dict.fromkeys(("lazy_graph_module", "LazyGraphModule", "lazy_graph_modules"), check_lazy_graph_module),
    **dict.fromkeys(("fake_layout", "FakeTensor"), check_fake_layout),
    "tracing_settings": check_tracing_settings,
    "reporting_layout_calls": check_reporting_layout_calls,
    "is_transforming": lambda: (
        torch.vmap(lambda x: x * compat.is_transforming())(torch.ones(1)) and not compat.is_transforming()
    ),
    "lazy_size_nodes": check_lazy_size_nodes,
    "torch_function_name": check_torch_function_name,
    "compile_apart": check_compile_apart,
    "is_recording": check_is_recording,
    "tensor_record": lambda: compat.tensor_record(x := torch.ones(1)) != compat.tensor_record(x.detach()),
    "storage_record": lambda: compat.storage_record(x := torch.ones(1)) == compat.storage_record(x.detach()),
    "is_compiling_not_exporting": check_is_compiling_not_exporting,
    "quiet_tracing": check_quiet_tracing,
    "watch_questions": check_watch_questions,
    **dict.fromkeys(("trace_functionally", "traced_graph", "untraced"), check_trace_functionally),
}


@pytest.mark.parametrize("name", CHECKS)
def test_interface_does_what_we_rely_on(name):
    assert CHECKS[name]()


def defined_names():
    names = set(compat.PATHS)
    for statement in ast.parse(Path(compat.__file__).read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            stored = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))
            names |= {node.id for node in stored if isinstance(node, ast.Name)}
    return {name for name in names if not name.startswith("_")} - {"PATHS", "Function", "name"}


def test_every_interface_has_a_test():
    assert defined_names() == {*SIGNATURES, *CHECKS}


def test_sources_use_only_names_that_the_module_has():
    """Its tables hide a misspelt name from the type checker."""
    used = {name for path in SOURCES for name in re.findall(r"torch_compat\.(?!py\b)(\w+)", path.read_text())}
    assert used <= defined_names() | {"frames"}  # tests/models/test_shortcuts.py tests that module


def test_a_missing_interface_is_named(monkeypatch):
    monkeypatch.setitem(compat.PATHS, "gone", "torch._C:_gone")
    with pytest.raises(tw.Error, match=r"needs torch\._C\._gone, which torch 2\.\d+"):
        _ = compat.gone


def test_importing_it_loads_no_torch():
    code = "import sys, tilewright.torch_compat; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# Our own attributes that a tensor has too, and those of other libraries.
NOT_TORCH = ("self.", "weight._values", "kernel._values", "os.", "functools.", "declared_class(config)._from_config")
NOT_TORCH += ("config._attn_implementation", "sys._getframe", "ctypes._CDataType", "copy.deepcopy(stacked")


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def own_names(trees):
    """The private attributes that our classes and modules define."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    return names


def private_uses(tree, own):
    """A private attribute counts unless we define it. A string counts if it names a part of torch."""
    owners = (aten, torch, torch.Tensor, torch.nn.Module(), aten.add.Tensor)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch" and any(is_private(part) or part == "experimental" for part in parts):
                    yield node.lineno, ".".join(parts)
        elif isinstance(node, ast.Attribute) and (is_private(node.attr) or node.attr == "experimental"):
            text, ours = ast.unparse(node), node.attr in own and not hasattr(torch.Tensor, node.attr)
            if text.startswith(("torch.", "aten.", "prims.")) or not (ours or text.startswith(NOT_TORCH)):
                yield node.lineno, node.attr
        elif isinstance(node, ast.ClassDef):
            methods = (each for each in node.body if isinstance(each, ast.FunctionDef) and is_private(each.name))
            yield from ((each.lineno, each.name) for each in methods if hasattr(torch.nn.Module, each.name))
        elif isinstance(node, ast.keyword) and is_private(node.arg or "") and node.arg not in own:
            yield node.lineno, node.arg
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w. ]+", node.value):
            for word in node.value.split():
                if "torch._" in word or (is_private(word) and any(hasattr(owner, word) for owner in owners)):
                    yield node.lineno, word


def test_no_other_source_uses_a_private_interface():
    trees = {path: ast.parse(path.read_text()) for path in SOURCES}
    own = own_names(trees.values())
    uses = [f"{path}:{line}: {name}" for path, tree in trees.items() for line, name in private_uses(tree, own)]
    assert not uses, "move these to tuner/torch_compat/, each with a test"


@pytest.mark.parametrize(
    "source",
    [
        "from torch._decomp import get_decompositions",
        "from torch.utils import _pytree",
        "import torch.fx.experimental.proxy_tensor",
        "torch._C.ours()",
        "weight._version",
        "class Layer:\n def _save_to_state_dict(self): pass",
        "aten._softmax.default",
        "lowering('relu _softmax')",
        "vars(module)['_buffers']",
        "make_fx(f, _allow_non_fake_inputs=True)",
    ],
)
def test_each_kind_of_use_is_found(source):
    assert list(private_uses(ast.parse(source), {"_C", "_version"}))
