"""Holds every private or experimental interface of torch that Tilewright uses. No source outside it may name one.

Names in the tables are looked up on first use, so importing this module loads neither torch nor Dynamo, and a
release of torch that drops one breaks only the feature that needs it. Later uses cost a module attribute.
tests/tuner/test_torch_compat.py has a test for each name.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import itertools
import logging
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tilewright.errors import Error

if TYPE_CHECKING:
    import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# Each entry maps our name to "module:attribute".
_INTERFACES = {
    # Operators and containers.
    "OperatorBase": "torch._ops:OperatorBase",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "pytree": "torch.utils._pytree:",
    # Tensors.
    "coo_indices": "torch:Tensor._indices",
    "coo_values": "torch:Tensor._values",
    "stored_count": "torch:Tensor._nnz",
    "read_only_address": "torch:Tensor.const_data_ptr",
    "lazy_clone": "torch:_lazy_clone",
    "is_copy_on_write": "torch._C:_is_cow_tensor",
    "mkldnn_layout": "torch:_mkldnn",
    # Tracers that may be running.
    "is_jit_tracing": "torch._C:_is_tracing",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "dispatch_mode": "torch._C:_get_dispatch_mode",
    "DispatchModeKey": "torch._C:_TorchDispatchModeKey",
    # Tracing on fake tensors.
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "fast_detach": "torch._subclasses.fake_impls:fast_detach",
    "lazy_size_nodes": "torch.fx.experimental.proxy_tensor:maybe_enable_thunkify",
    "ProxyTensor": "torch.fx.experimental.proxy_tensor:_ProxyTensor",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "lazy_graph_modules": "torch.fx._lazy_graph_module:_use_lazy_graph_module",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "core_aten_decompositions": "torch._decomp:core_aten_decompositions",
    "get_decompositions": "torch._decomp:get_decompositions",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
    # Symbolic sizes.
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "StatelessSymbolicContext": "torch.fx.experimental.symbolic_shapes:StatelessSymbolicContext",
    "free_unbacked_symbols": "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "sym_sqrt": "torch:_sym_sqrt",
    # The compiler.
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "make_boxed_func": "torch._functorch._aot_autograd.utils:make_boxed_func",
    "compile_session": "torch.compiler:_compile_session_context",
    "TracingContext": "torch._guards:TracingContext",
    "OptimizedModule": "torch._dynamo:OptimizedModule",
    "BackendCompilerFailed": "torch._dynamo.exc:BackendCompilerFailed",
    "reorder_graphs_on_use": "torch._C._dynamo.eval_frame:_set_lru_cache",
    "dynamo_config": "torch._dynamo:config",
    "shape_config": "torch.fx.experimental._config:",
    "inductor_config": "torch._inductor.config:",
    # Devices.
    "has_avx2": "torch.cpu:_is_avx2_supported",
    "has_vnni": "torch.cpu:_is_vnni_supported",
    "cuda_sleep": "torch.cuda:_sleep",
    # Kernels that ours are compared with.
    "int_mm": "torch:_int_mm",
    "int4_pack": "torch:_convert_weight_to_int4pack",
    "int4_mm": "torch:_weight_int4pack_mm",
    "per_channel_quantized": "torch:_make_per_channel_quantized_tensor",
    "mkl_pack": "torch:ops.mkl._mkl_reorder_linear_weight",
    "mkl_linear": "torch:ops.mkl._mkl_linear",
    "onednn_has_bfloat16": "torch:ops.mkldnn._is_mkldnn_bf16_supported",
    "onednn_has_float16": "torch:ops.mkldnn._is_mkldnn_fp16_supported",
    "onednn_pack_linear": "torch:ops.mkldnn._reorder_linear_weight",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise",
    "onednn_pack_convolution": "torch:ops.mkldnn._reorder_convolution_weight",
    "onednn_convolution": "torch:ops.mkldnn._convolution_pointwise",
}

# These private ATen operators occur in graphs. `aten_softmax` is `torch.ops.aten._softmax`.
_ATEN_OPERATORS = (
    "_int_mm",
    "_adaptive_avg_pool2d",
    "_assert_tensor_metadata",
    "_conj",
    "_conj_physical",
    "_fused_rms_norm",
    "_local_scalar_dense",
    "_log_softmax",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "_neg_view",
    "_safe_softmax",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_softmax",
    "_sparse_sum",
    "_to_copy",
    "_unsafe_index",
    "_unsafe_view",
)

PATHS = _INTERFACES | {f"aten{name}": f"torch:ops.aten.{name}" for name in _ATEN_OPERATORS}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = PATHS[name].partition(":")
    release = importlib.import_module("torch").__version__
    try:
        holder = importlib.import_module(module)
        interface = operator.attrgetter(attribute)(holder) if attribute else holder
    except (AttributeError, ImportError) as error:
        path = f"{module}.{attribute}".rstrip(".")
        raise Error(f"this needs {path}, which torch {release} does not have") from error
    globals()[name] = interface
    return interface


def _get(name: str) -> Any:
    """Return an interface from the tables. A module's own globals do not go through its `__getattr__`."""
    return globals().get(name) or __getattr__(name)


# Tensors

# This function tells how often torch has seen a tensor change in place.
# It raises RuntimeError for one from `inference_mode`.
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")

# These methods read what a sparse tensor stores, beside the public ones.
SPARSE_READERS = ("_nnz", "_values", "_indices")


def storage_holders(tensor: torch.Tensor) -> int:
    """Count the tensors that lie on a tensor's storage, itself included. A NumPy view holds one."""
    import torch

    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # the Python object `storage` counts too


def tensor_record(tensor: torch.Tensor) -> int:
    """Return the address of a tensor's `TensorImpl`, the C++ object that holds its shape and points to its storage."""
    return tensor._cdata


def storage_record(tensor: torch.Tensor) -> int:
    """Return the address of the `StorageImpl` that a tensor lies on."""
    address: int = tensor.untyped_storage()._cdata
    return address


def thread_count_function() -> ctypes._NamedFuncPointer:
    """Return `at::get_num_threads` as a C function. Raise AttributeError if torch does not export it."""
    import torch

    return ctypes.CDLL(torch._C.__file__)["_ZN2at15get_num_threadsEv"]


# Operators

# Stored graphs hold this name, whatever torch calls the function.
SYM_SQRT_NAME = "torch._sym_sqrt"


def operator_name(target: object) -> str:
    """Return an operator's name, such as "add" for `aten.add.Tensor`. Return "" for what is no operator."""
    return getattr(target, "_opname", "")


def overload_name(target: object) -> str:
    """Return the name of an operator's overload, such as "Tensor" for `aten.add.Tensor`."""
    return str(operator.attrgetter("_overloadname")(target))


def mutates(target: object) -> bool:
    """Tell whether the target is an operator that writes to an argument."""
    return isinstance(target, _get("OpOverload")) and bool(target._schema.is_mutable)


def overload_of(function: object) -> Any:
    """Return the operator behind a `torch.library.custom_op`. Anything else is returned as it is."""
    return getattr(function, "_opoverload", function)


# Modules

# Under these keys, a module's `vars` keep its tensors, its children, its hooks and the result of its `compile()`.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
COMPILED_CALL = "_compiled_call_impl"


class OwnState:
    """A base class for a module with state that is in no parameter or buffer. List it before `torch.nn.Module`."""

    def _saved_state(self) -> dict[str, torch.Tensor]:
        """Return the tensors that `state_dict` gets, by their names in this module."""
        raise NotImplementedError

    def _load_state(
        self, state: dict[str, object], prefix: str, missing_keys: list[str], unexpected: list[str], errors: list[str]
    ) -> None:
        """Load this module's state, and note any problem in the lists.

        `unexpected` starts with the keys under `prefix` that match no parameter or buffer.
        """
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        destination.update({prefix + name: tensor for name, tensor in self._saved_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, object],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others: list[str] = []
        load = super()._load_from_state_dict  # type: ignore[misc]
        load(state_dict, prefix, local_metadata, strict, missing_keys, others, error_msgs)
        self._load_state(state_dict, prefix, missing_keys, others, error_msgs)
        unexpected_keys += others


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Tell whether the module itself has a hook that runs before or after its `forward`."""
    return bool(vars(module)[FORWARD_HOOKS] or vars(module)[FORWARD_PRE_HOOKS])


def uncompiled(model: Any) -> Any:
    """Return the module inside a result of `torch.compile`. Anything else is returned as it is."""
    return model._orig_mod if isinstance(model, _get("OptimizedModule")) else model


def is_compiled(function: object) -> bool:
    """Tell whether the function is a result of `torch.compile`, or the `forward` of one."""
    return hasattr(function, "_torchdynamo_orig_callable")


# Tracing

_OWN_REGION = 1 << 30  # Dynamo numbers its other regions from 0


def is_recording() -> bool:
    """Tell whether a tracer other than Dynamo is running, or tensors are fake."""
    keys, mode = _get("DispatchModeKey"), _get("dispatch_mode")
    return bool(_get("is_jit_tracing")() or mode(keys.FAKE) or mode(keys.PROXY))


def is_tracing_this_thread() -> bool:
    """Tell whether this very call is being compiled or exported. Dynamo traces this function too.

    `torch.compiler.is_compiling` will not do, since it is true in every thread while one of them compiles.
    """
    import torch

    if torch.compiler.is_dynamo_compiling():
        return True
    return torch.compiler.is_compiling() and (_get("TracingContext").try_get() is not None or is_recording())


@functools.cache
def around_compilation(outer: contextlib.AbstractContextManager[object]) -> None:
    """Make Dynamo enter `outer` whenever it finds no graph for a frame, before it takes its own lock.

    The change lasts for the rest of the process.
    """
    convert_frame = importlib.import_module("torch._dynamo.convert_frame")
    dynamo_lock = convert_frame.compile_lock

    class BothLocks:
        """Stands in for Dynamo's lock."""

        def __enter__(self) -> None:
            with contextlib.ExitStack() as on_failure:
                on_failure.enter_context(outer)
                dynamo_lock.acquire()
                on_failure.pop_all()

        def __exit__(self, *error: Any) -> None:
            dynamo_lock.release()
            outer.__exit__(*error)

    convert_frame.compile_lock = BothLocks()  # type: ignore[attr-defined]


def compile_apart(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Call `torch.compile` so that the graphs do not count towards other callers' limit. Hold the tracing lock.

    Dynamo keeps the region whose graphs it looks up in one variable for all threads. With a region for each model, or
    with the variable put back when a call ends, a call in another thread would miss its graphs and trace them again.
    """
    import torch

    eval_frame: Any = importlib.import_module("torch._dynamo.eval_frame")
    # A host that measures packs may have an older torch.
    if not hasattr(eval_frame, "set_eval_frame_isolate_recompiles_id"):
        return torch.compile(function, **options)
    regions = eval_frame._next_isolate_recompiles_id
    eval_frame._next_isolate_recompiles_id = itertools.repeat(_OWN_REGION)
    try:
        options |= {"isolate_recompiles": True, "recompile_limit": _get("dynamo_config").accumulated_recompile_limit}
        compiled = torch.compile(function, **options)
    finally:
        eval_frame._next_isolate_recompiles_id = regions

    def call(*args: object, **kwargs: object) -> object:
        eval_frame.set_eval_frame_isolate_recompiles_id(_OWN_REGION)
        return compiled(*args, **kwargs)

    return call


def is_compiling_not_exporting() -> bool:
    """Tell whether Dynamo is tracing this call for `torch.compile`. Dynamo traces this function too."""
    import torch

    if not torch.compiler.is_dynamo_compiling():
        return False
    # Torch 2.11 traces `is_exporting()` as always true. Releases without the flag trace it rightly.
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return not torch.compiler._is_exporting_flag
    return not torch.compiler.is_exporting()


def trace_symbolically(function: Callable[..., Any], decompositions: object) -> Callable[..., torch.fx.GraphModule]:
    """Return `make_fx` on fake tensors, for a function that may also hold real ones."""
    tracer: Callable[..., torch.fx.GraphModule] = _get("make_fx")(
        function, decompositions, tracing_mode="symbolic", _allow_non_fake_inputs=True
    )
    return tracer


def trace_functionally(
    function: Callable[..., Any], inputs: list[torch.Tensor]
) -> tuple[torch.fx.GraphModule, list[int]]:
    """Trace a function from fake tensors to a list as AOTAutograd would, but in one pass where that takes two.

    Return the graph, and the positions of the inputs that the function writes to. The graph returns their new values
    after the function's results.
    """
    import torch
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    updated: list[int] = []

    def with_updates(*tensors: Any) -> list[Any]:
        results = function(*tensors)
        if any(torch._functionalize_has_metadata_mutation(tensor.elem) for tensor in tensors):
            raise Error("it changes the shape or the strides of an input in place")
        updated[:] = [n for n, x in enumerate(tensors) if torch._functionalize_has_data_mutation(x.elem)]  # type: ignore[attr-defined]
        return [*results, *(tensors[position] for position in updated)]

    functional = dispatch_functionalize(with_updates, FunctionalTensorMode())
    with _get("compile_session")(), _get("enable_python_dispatcher")(), _get("lazy_graph_modules")(True):
        return trace_symbolically(lambda *tensors: functional(*tensors), {})(*inputs), updated


def watch_questions(environment: Any, listener: Callable[[Any, Any], None]) -> None:
    """Pass `listener` each symbolic expression whose value is asked for, with the answer. A `ShapeEnv` itself keeps no
    guard for one that it has met before, or that follows from others or from no size being 1."""
    evaluate = environment.evaluate_sym_node

    def watched(node: Any, *args: object, **kwargs: object) -> object:
        question, answer = node.expr, evaluate(node, *args, **kwargs)
        listener(question, answer)
        return answer

    environment.evaluate_sym_node = watched


def _tracer() -> Any:
    mode = _get("dispatch_mode")(_get("DispatchModeKey").PROXY)
    return mode and mode.tracer


def traced_graph() -> torch.fx.Graph | None:
    """Return the graph that `make_fx` is writing, if it is running."""
    tracer = _tracer()
    return None if tracer is None else tracer.graph


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Run on real tensors in the middle of a trace."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes():
        yield


@contextlib.contextmanager
def reporting_layout_calls() -> Iterator[None]:
    """Let a `TorchFunctionMode` see `to_dense()` and `layout` of traced tensors. Hold the tracing lock.

    Their class answers those two by itself, and the first gives a strided tensor back as it is.
    """
    import torch

    with contextlib.ExitStack() as stack:
        traced = _get("FunctionalTensor")
        for name in vars(traced).keys() & {"to_dense", "layout"}:
            stack.callback(setattr, traced, name, vars(traced)[name])
            setattr(traced, name, getattr(torch.Tensor, name))
        yield


def trace_on_values(function: Callable[..., Any]) -> Callable[..., torch.fx.GraphModule]:
    """Return `make_fx` on real tensors. What the function reads out of them becomes a constant."""
    tracer: Callable[..., torch.fx.GraphModule] = _get("make_fx")(function, _error_on_data_dependent_ops=False)
    return tracer


@contextlib.contextmanager
def observing(observe: Callable[[Any, Any, Any], None], decomposed: bool) -> Iterator[None]:
    """Pass `observe` each operator that runs, with its arguments. If `decomposed`, torch's decompositions in Python
    take the place of its C++ operators, as they do while AOTAutograd traces."""
    import torch

    composite = torch._C.DispatchKey.CompositeImplicitAutograd

    class Observer(_get("TorchDispatchMode")):  # type: ignore[misc]
        """Reports each operator, and then runs it."""

        def __torch_dispatch__(self, target: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
            if decomposed and composite in target.py_kernels:
                with self:
                    if (result := target.py_kernels[composite](*args, **kwargs or {})) is not NotImplemented:
                        return result
            observe(target, args, kwargs)
            return target(*args, **kwargs or {})

    with _get("enable_python_dispatcher")() if decomposed else contextlib.nullcontext(), Observer():
        yield


def swap_tracing_options(values: tuple[bool, ...] = (True, False, False)) -> tuple[bool, ...]:
    """Set three options of Dynamo's, and return what they were. With the default, a norm's epsilon stays a constant,
    later hooks are seen, and sizes that happen to be equal stay apart.

    They hold for this thread alone.
    """
    dynamo, shapes = _get("dynamo_config"), _get("shape_config")
    before = dynamo.specialize_float, dynamo.skip_nnmodule_hook_guards, shapes.use_duck_shape
    dynamo.specialize_float, dynamo.skip_nnmodule_hook_guards, shapes.use_duck_shape = values
    return before


def weight_positions() -> set[int]:
    """Return the positions of the parameters and buffers among the inputs of the graph that AOTAutograd compiles."""
    return set(_get("TracingContext").get().fw_metadata.static_input_indices)


def fake_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the fake tensor that now holds the value of a tensor of a functional trace, or None for any other."""
    return tensor.from_functional() if type(tensor) is _get("FunctionalTensor") else None  # type: ignore[attr-defined]


def fake_like(fake: Any) -> torch.Tensor:
    """Return another fake tensor with the same layout and memory, without tracing anything."""
    import torch

    with torch._C.DisableTorchFunction():
        copy: torch.Tensor = _get("fast_detach")(fake.fake_mode, fake)
    return copy


def without_function_modes() -> contextlib.AbstractContextManager[object]:
    """Return a context in which no `__torch_function__` is called."""
    import torch

    context: contextlib.AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return context


def fake_memory(fake: Any) -> int:
    """Return a number that fake tensors share if they are views of the same memory."""
    import torch

    with torch._C.DisableTorchFunction():
        return int(fake.untyped_storage()._cdata)


def as_functional(fake: torch.Tensor) -> torch.Tensor:
    """Return a new tensor of the running functional trace, with this fake tensor behind it."""
    tensor: torch.Tensor = _get("FunctionalTensor").to_functional(fake)
    return tensor


def node_of(fake: object) -> torch.fx.Node | None:
    """Return the node that computes a fake tensor in the graph that `make_fx` is writing, if it has one."""
    slot = _tracer().tensor_tracker.get(fake)
    return None if slot is None else slot.proxy.node


def set_node(fake: object, node: torch.fx.Node) -> None:
    """Tell `make_fx` that this node of its graph computes the fake tensor."""
    import torch

    tracer = _tracer()
    tracer.tensor_tracker[fake] = _get("ProxyTensor")(torch.fx.Proxy(node, tracer), None)


def append_node(graph: torch.fx.Graph, target: Any, args: Any, kwargs: Any) -> torch.fx.Node:
    """Add a call to the graph that `make_fx` is writing. Under AOTAutograd, it gets the module of Dynamo's node."""
    import torch

    node = graph.create_node("call_function", target, args, kwargs, operator_name(target) or None)
    if modules := torch.fx.traceback.get_current_meta().get("nn_module_stack"):
        node.meta["nn_module_stack"] = modules
    return node


def lazy_graph_module(root: torch.nn.Module, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Return a `GraphModule` that writes its Python code only when it is first called, which most never are."""
    module: torch.fx.GraphModule = _get("LazyGraphModule")(root, graph)
    return module


def fake_layout(fake: Any, tensor: torch.Tensor) -> tuple[torch.dtype, torch.device, bool, tuple[Any, ...]] | None:
    """Describe a traced tensor and the fake one behind it: their dtype and device, whether the first requires
    gradients, and the shape, strides and offset in one row. Return None if there is more to them, or if they differ."""
    import torch

    if (
        type(fake) is not _get("FakeTensor")
        or fake.constant is not None
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return None
    with torch._C.DisableTorchFunction():  # a tracer's mode would be asked about each attribute
        if fake.layout != torch.strided or fake.is_nested or fake.is_quantized:
            return None
        if any(x.is_conj() or x.is_neg() for x in (fake, tensor)):
            return None
        numbers, seen = ((*x.shape, *x.stride(), x.storage_offset()) for x in (fake, tensor))
        requires_grad = tensor.requires_grad
    expressions = ([n.node.expr if isinstance(n, torch.SymInt) else n for n in row] for row in (numbers, seen))
    return (fake.dtype, fake.fake_device, requires_grad, numbers) if operator.eq(*expressions) else None


def is_transforming() -> bool:
    """Tell whether a transform of `torch.func`, such as `vmap`, is running."""
    import torch

    return bool(torch._C._functorch.get_dynamic_layer_stack_depth())


def tracing_settings() -> tuple[object, ...]:
    """Return what decides, beside a call's arguments, which operators it comes to and what they return."""
    import torch

    state = torch._C
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        state._get_flash_sdp_enabled(),  # the flags for attention hold on the CPU too
        state._get_mem_efficient_sdp_enabled(),
        state._get_cudnn_sdp_enabled(),
        state._get_math_sdp_enabled(),
        state._get_mkldnn_enabled(),
        state._get_cudnn_enabled(),
        state._get_deterministic_algorithms(),
        state._functorch.get_dynamic_layer_stack_depth(),
        *map(state._get_function_stack_at, range(state._len_torch_function_stack())),  # such as `with torch.device(…)`
        *map(state._get_dispatch_stack_at, range(state._len_torch_dispatch_stack())),
    )


_TORCH_MODULES = ("torch", "torch._tensor", "torch._C._nn", "torch.functional", "torch.nn.functional", "_operator")
_STATELESS_NAMESPACES = ("aten", "prims", "tilewright")  # a user's operator may run any Python while it is traced


def torch_function_name(function: Any) -> str | None:
    """Return the name of torch's or our operator, of a tensor's method or property, or of one of torch's functions.

    None of those keeps state. Return None for any other function.
    """
    import torch

    if isinstance(function, _get("OpOverload") | _get("OpOverloadPacket")):
        namespace, _, operator_name = getattr(function, "overloadpacket", function)._qualified_op_name.partition("::")
        return str(operator_name) if namespace in _STATELESS_NAMESPACES else None
    name: str | None = getattr(function, "__name__", None)
    if name == "__get__":
        function = function.__self__
        name = getattr(function, "__name__", None)
    is_method = getattr(function, "__objclass__", None) is torch._C.TensorBase
    return name if is_method or getattr(function, "__module__", None) in _TORCH_MODULES else None


def boxed(function: Function) -> Function:
    """Have AOTAutograd pass a function, or the instances of a class, all inputs as one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


@contextlib.contextmanager
def quiet_tracing() -> Iterator[None]:
    """Stop fake tensors and `torch.export` from logging their failures."""
    loggers = list(map(logging.getLogger, ("torch._subclasses.fake_tensor", "torch.export._trace")))
    with contextlib.ExitStack() as stack:
        for logger in loggers:
            stack.callback(functools.partial(setattr, logger, "disabled", logger.disabled))
            logger.disabled = True
        yield
