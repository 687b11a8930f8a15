"""Runs torch's own CUDA ops with its CPU kernels, on the host's view of emulated device memory.

CUDA's rules against mixing devices still hold. deepwheel's kernels do not pass through here: they
are launched as on a GPU, and the emulator runs them.
"""

import ctypes
import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)

# These launch no kernel, so torch's CUDA code for them works on the stand-in runtime.
AS_THEY_ARE = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "_efficientzerotensor"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_fused_sdp_choice"),
}
# The arguments, by op, that CUDA also takes from the CPU.
MAY_BE_ON_CPU = {
    **dict.fromkeys(("copy_", "_foreach_copy_"), ("self", "src")),
    **dict.fromkeys(("index", "_unsafe_index", "index_put_", "_index_put_impl_"), ("indices",)),
}

_kept = []  # Registrations end when their library is dropped.
_host_view = None


def on_host(tensor):
    """A CPU tensor that shares a `cuda` tensor's memory."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    address = _host_view(storage.data_ptr()) or 0
    memory = torch._C._construct_storage_from_data_pointer(address, CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


@contextmanager
def drawing_from(generator):
    """Seeds the CPU's generator from a CUDA generator's state, and advances only the latter."""
    if generator is None:
        torch.cuda.init()
        generator = torch.cuda.default_generators[0]
    elif generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    offset, before = generator.get_offset(), torch.get_rng_state()
    generator.set_offset(offset + 4)
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
    try:
        yield
    finally:
        torch.set_rng_state(before)


class Call:
    """Converts one call's arguments to the CPU, and its results back."""

    def __init__(self, op_name):
        self._op_name = op_name
        self._originals = {}  # by the id of the CPU tensor, which the entry keeps alive
        self._outputs = []

    def argument(self, declared, value):
        if isinstance(value, (list, tuple)):
            return [self.argument(declared, each) for each in value]
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, torch.Generator):
            return None
        if not isinstance(value, Tensor):
            return value
        if not value.is_cuda:
            self._check_cpu_tensor(declared, value)
            return value
        converted = on_host(value)
        if declared.is_out:  # The op may resize it, which borrowed memory does not allow.
            self._outputs.append(converted := converted.clone())
        self._originals[id(converted)] = value, converted
        return converted

    def _check_cpu_tensor(self, declared, tensor):
        is_written = declared.alias_info is not None and declared.alias_info.is_write
        is_scalar = tensor.dim() == 0 and not is_written
        if not is_scalar and declared.name not in MAY_BE_ON_CPU.get(self._op_name, ()):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu! (argument {declared.name} of {self._op_name})"
            )

    def write_outputs(self):
        for output in self._outputs:
            original = self._originals[id(output)][0]
            if original.shape != output.shape:
                original.resize_(output.shape)
            on_host(original).copy_(output)

    def result(self, value):
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(self.result, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._originals:
            return self._originals[id(value)][0]
        moved = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=GPU)
        on_host(moved).copy_(value)
        return moved


def cpu_form(op, name, args):
    """The function that does a CUDA op's work on CPU tensors."""
    if name in ("_softmax", "_log_softmax") and args[2]:  # Only CUDA has half_to_float.
        return lambda x, dim, _, **out: op(x.float(), dim, False, **out)
    if name == "histc":  # Only CUDA counts integers.
        return lambda x, *rest, **named: op(x.double(), *rest, **named).to(x.dtype)
    # The dispatcher hands a wrapped scalar to Python as a number, which the op would refuse.
    for declared, value in zip(op._schema.arguments, args):
        if isinstance(declared.type, torch.TensorType) and not isinstance(value, Tensor):
            is_method = name.endswith("_") and not name.endswith("__")
            return getattr(Tensor if is_method else torch, name, op)
    return op


def kernel_for(op, name):
    def kernel(*args, **kwargs):
        declared, call = {each.name: each for each in op._schema.arguments}, Call(name)
        generator = {**dict(zip(declared, args)), **kwargs}.get("generator")
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        with (
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
            drawing_from(generator) if is_random else nullcontext(),
        ):
            cpu_args = [*map(call.argument, declared.values(), args)]
            cpu_kwargs = {key: call.argument(declared[key], each) for key, each in kwargs.items()}
            result = cpu_form(op, name, args)(*cpu_args, **cpu_kwargs)
            call.write_outputs()
            return args[0] if name == "copy_" else call.result(result)

    return kernel


def replace_cuda_kernels():
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace != "aten" or name in AS_THEY_ARE:
            continue
        # copy_ has one kernel for all devices.
        if overloaded == "copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(
            qualified, "CUDA"
        ):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.m.impl(overloaded, "CUDA", kernel_for(op, name), False)


def install(runtime):
    global _host_view
    _host_view = runtime.emulator_host_view
    _host_view.argtypes, _host_view.restype = [ctypes.c_void_p], ctypes.c_void_p
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced.
        replace_cuda_kernels()
    # These choose kernels that have no CPU form.
    torch.backends.cudnn.enabled = False
    for backend in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
