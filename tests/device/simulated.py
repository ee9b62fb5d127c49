"""A simulated accelerator: CPU tensors that report `cuda:N` or `mps`, and obey that device's rules.

It shows devices, dtypes, forward passes and every wait of the host. It shows nothing of a real device's speed,
rounding or memory. `install` changes torch for good, so it needs a process of its own.
"""

import ctypes
import sys
import threading
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CPU = torch.device("cpu")
GPU_BYTES = 1 << 30
# The host needs the values for these, or for the shape of their result.
_NEED_VALUES = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
_NEED_VALUES |= {"_unique2", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_OPS = ("token_logprobs", "token_stats", "token_divergence", "logit_logprobs")


@dataclass
class Machine:
    """The simulated accelerators, and what has happened on them."""

    kind: str = "cuda"
    count: int = 2
    current: int = 0
    # By the lines that caused them. Only the main thread's count, since that one launches the passes.
    waits: Counter = field(default_factory=Counter)
    used: set = field(default_factory=set)
    kernel_calls: int = 0
    # For each device, the copies to the host that nobody has waited for yet: (destination, values).
    in_flight: dict = field(default_factory=dict)

    def wait(self, device):
        _deliver(self.in_flight.pop(device, []))
        if threading.current_thread() is threading.main_thread():
            self.waits[_cause()] += 1


machine = Machine()


@contextmanager
def running(kind="cuda", count=2):
    """Inside this block the process has a new machine."""
    global machine
    machine = Machine(kind, count)
    with _Placing():
        yield machine


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device=None, requires_grad=False):
        # accelerate copies a parameter by calling its class.
        if device is None:
            return torch.nn.Parameter(values, requires_grad)
        if device.type == "mps" and values.dtype is torch.float64:
            raise TypeError("The MPS framework doesn't support float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device, **layout)
        tensor.on_host = values
        machine.used.add(str(device))
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.on_host = other.on_host

    def __repr__(self):
        return f"{self.on_host} on {self.device}"

    def __deepcopy__(self, memo):
        return memo.setdefault(id(self), self.detach().clone())

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def untyped_storage(self):
        return self.on_host.untyped_storage()


class _Placing(TorchDispatchMode):
    """Sees the calls that put a tensor on the device, and so have none from there among their inputs."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


class _Event:
    def __init__(self, **_):
        self._copies = []

    def record(self, stream):
        self._copies = list(machine.in_flight.get(stream, []))

    def synchronize(self):
        _deliver(self._copies)
        machine.wait(None)


def _dispatch(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    wanted = kwargs.get("device")
    if _is_host(wanted) and not any(isinstance(tensor, DeviceTensor) for tensor in tensors):
        return operator(*args, **kwargs)
    if operator.namespace == "fused_logprobs":
        # The op's own Python runs on the device's tensors, so that it chooses its backend as it would there.
        with _Placing():
            return getattr(sys.modules["fused_logprobs.library"], operator._opname)._init_fn(*args, **kwargs)
    is_copy = operator in (aten._to_copy.default, aten.copy_.default)
    device = _resolved(wanted or (args[0].device if is_copy else _common_device(operator, args, tensors)))
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    if wanted is not None and wanted.type != "meta":
        host_kwargs |= {"device": CPU, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
    if operator is aten.mm.dtype:
        result = torch.mm(*(operand.to(args[2]) for operand in host_args[:2]))
    else:
        result = operator(*host_args, **host_kwargs)
    if is_copy:
        source = args[operator is aten.copy_.default]
        _note_copy(source, device, result, kwargs.get("non_blocking") or args[2:] == (True,))
    elif operator._opname in _NEED_VALUES:
        machine.wait(device)

    def placed(value):
        if not isinstance(value, torch.Tensor) or _is_host(device):
            return value
        changed = [tensor for tensor in tensors if _on_host(tensor) is value and tensor.device == device]
        return changed[0] if changed and not operator.is_view else DeviceTensor(value, device)

    result = tree_map(placed, result)
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


def _common_device(operator, args, tensors):
    """A scalar on the host may join in. So may an index there, though the host then waits for its copy."""
    if operator._opname in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if any(index.is_cpu or index.dtype is torch.bool for index in indices):
            machine.wait(args[0].device)
        tensors = [it for it in tensors if not (it.is_cpu and any(it is index for index in indices))]
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {devices}")
    return devices.pop()


def _note_copy(source, device, result, non_blocking):
    if source.is_cpu == (device == CPU) or device.type == "meta" or not source.numel():
        return
    if source.is_cpu:
        if not (non_blocking and getattr(source, "is_page_locked", False)):
            machine.wait(device)
    elif non_blocking:
        # Whoever reads it without waiting finds rubbish.
        machine.in_flight.setdefault(source.device, []).append([result, result.clone()])
        result.fill_(torch.nan if result.is_floating_point() else -1)
    else:
        machine.wait(source.device)


def _deliver(copies):
    for copy in filter(None, copies):
        destination, values = copy
        destination.copy_(values)
        copy.clear()


def _cause():
    """The innermost line outside torch, and the product's line that led there."""
    frames = [
        frame
        for frame in traceback.extract_stack()
        if frame.filename != __file__
        and "/torch/" not in frame.filename
        and frame.name != "__torch_function__"
    ]
    ours = [frame for frame in frames if "/ppl/" in frame.filename]
    return " < ".join(f"{Path(it.filename).name}:{it.lineno}" for it in (frames[-1], *ours[-1:]))


def _on_host(value):
    return value.on_host if isinstance(value, DeviceTensor) else value


def _is_host(device):
    return device is None or device.type in ("cpu", "meta")


def _resolved(device):
    device = torch.device(machine.kind, device) if isinstance(device, int) else torch.device(device)
    if _is_host(device):
        return device
    index = machine.current if device.index is None else device.index
    if device.type != machine.kind or index >= machine.count:
        raise RuntimeError(f"invalid device ordinal: {device}")
    return torch.device(device.type, index)


def _to(tensor, *args, to=torch.Tensor.to, **kwargs):
    """torch would ask its driver what a bare index or a bare "cuda" means."""
    if args and isinstance(args[0], int | str | torch.device):
        args = _resolved(args[0]), *args[1:]
    if kwargs.get("device") is not None:
        kwargs["device"] = _resolved(kwargs["device"])
    return to(tensor, *args, **kwargs)


def _tensor(data, *, device=None, make=torch.tensor, **kwargs):
    return make(data, **kwargs) if device is None else make(data, device="cpu", **kwargs).to(device)


def _page_locked(tensor):
    copy = tensor.clone()
    copy.is_page_locked = True
    return copy


def _attention(
    query, key, value, attn_mask=None, attend=torch.nn.functional.scaled_dot_product_attention, **kwargs
):
    operands = query, key, value, attn_mask
    (device,) = {operand.device for operand in operands if operand is not None}
    result = attend(*map(_on_host, operands), **kwargs)
    return result if _is_host(device) else DeviceTensor(result, device)


def _kernel(name):
    """The Triton kernels have tests of their own. Here the PyTorch path gives their answers."""
    from fused_logprobs import Head, chunked

    def on_host(value):
        if isinstance(value, Head):
            return replace(value, weight=_on_host(value.weight), bias=_on_host(value.bias))
        return _on_host(value)

    def launch(*args, **options):
        machine.kernel_calls += 1
        return tree_map(
            lambda it: DeviceTensor(it, args[0].device),
            getattr(chunked, name)(*map(on_host, args), **options),
        )

    return launch


def _adapter_weights(*args, device=None, **kwargs):
    """safetensors would make the device's tensors in Rust."""
    from peft import load_peft_weights

    return {name: it.to(device) for name, it in load_peft_weights(*args, device="cpu", **kwargs).items()}


def install():
    import ppl.api.scorer  # noqa: F401
    from fused_logprobs.gpu.cards import KNOWN_CARDS
    from ppl.model.float32 import is_dense

    # Each type of device has a guard in this table. The CPU's, at 0, does nothing, so it can serve CUDA and MPS.
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 14).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[13] = guards[0]
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    # torch lists its constructors at the first such block, and must list the real `torch.tensor`.
    with torch.device("meta"):
        torch.tensor([])
    replacements = {
        "torch.tensor": _tensor,
        "torch.Tensor.to": _to,
        "torch.Tensor.pin_memory": _page_locked,
        "torch.nn.functional.scaled_dot_product_attention": _attention,
        "torch.accelerator.current_accelerator": lambda check_available=False: torch.device(machine.kind),
        "torch.accelerator.device_count": lambda: machine.count,
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda.Event": _Event,
        "torch.cuda.current_stream": _resolved,
        "torch.cuda.current_device": lambda: machine.current,
        "torch.cuda.set_device": lambda device: setattr(machine, "current", _resolved(device).index),
        "torch.cuda.get_device_capability": lambda device=None: (9, 0),
        "torch.cuda.mem_get_info": lambda device: (
            machine.used.add(str(_resolved(device))) or (GPU_BYTES,) * 2
        ),
        "transformers.modeling_utils.caching_allocator_warmup": lambda *_, **__: None,
        "peft.peft_model.infer_device": lambda: machine.kind,
        "peft.peft_model.load_peft_weights": _adapter_weights,
        "fused_logprobs.gpu.cards._cuda_card": lambda index: KNOWN_CARDS["H100"],
    }
    replacements |= {f"fused_logprobs.gpu.launch.{name}": _kernel(name) for name in _OPS}
    for name, module in list(sys.modules.items()):
        if name.startswith("ppl.") and vars(module).get("is_dense") is is_dense:
            replacements[f"{name}.is_dense"] = _is_dense
    for name, replacement in replacements.items():
        mock.patch(name, replacement).start()


def _is_dense(tensor):
    return type(_on_host(tensor)) in (torch.Tensor, torch.nn.Parameter) and tensor.is_floating_point()
