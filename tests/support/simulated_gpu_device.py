"""The simulated GPU's device: torch's PrivateUse1 slot, with CPU memory and CPU kernels behind it.

A kernel runs at once while nothing is pending. Behind an unfinished collective it joins the backlog, and the host
goes on with outputs that are filled later, as on a CUDA stream.
"""

import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

KIND = "simgpu"
aten = torch.ops.aten
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
FREE = {aten.empty, aten.empty_strided, aten.resize_}  # these launch nothing


@dataclass
class Cost:
    kernels: int = 0
    syncs: int = 0
    refused: int = 0  # allocations


class Backlog:
    """What the device has yet to do. The first entry stays until it is done."""

    def __init__(self):
        self.entries, self.changed, self.failure = deque(), threading.Condition(), None

    def append(self, entry):
        with self.changed:
            self.entries.append(entry)
            self.changed.notify_all()

    def wait(self):
        with self.changed:
            self.changed.wait_for(lambda: not self.entries)
        if self.failure:
            raise RuntimeError("The simulated GPU failed in an earlier kernel.") from self.failure

    @torch.inference_mode()  # the entries may write to inference tensors
    def serve(self):
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.entries)
            try:
                self.entries[0]()
            except Exception as error:
                self.failure = self.failure or error
            with self.changed:
                self.entries.popleft()
                self.changed.notify_all()


spent = Cost()
backlog = Backlog()
_generator = torch.Generator()
_limits = []


class Module:
    """What torch asks of `torch.simgpu`."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    empty_cache = staticmethod(lambda: None)
    manual_seed_all = staticmethod(_generator.manual_seed)

    @staticmethod
    def synchronize(device=None):
        spent.syncs += 1
        backlog.wait()


@contextmanager
def counting():
    """Gives a `Cost`, which holds what the block spent once it has ended."""
    cost, before = Cost(), dict(vars(spent))
    try:
        yield cost
    finally:
        vars(cost).update({name: value - before[name] for name, value in vars(spent).items()})


@contextmanager
def out_of_memory(above=0):
    """Inside it, a new tensor of more than `above` bytes raises `torch.OutOfMemoryError`."""
    _limits.append(above)
    try:
        yield
    finally:
        _limits.pop()


def behind(tensor):
    """The host tensor that shares a device tensor's memory. It is out of date while there is a backlog."""
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(tensor.untyped_storage().backing, tensor.storage_offset(), tensor.size(), tensor.stride())


def _bind(tensor, host):
    backing = host.untyped_storage()
    facade = torch._C._construct_storage_from_data_pointer(backing.data_ptr(), tensor.device, backing.nbytes())
    facade.backing = backing  # the facade does not own the memory
    aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KEYS, tensor, facade, host.storage_offset(), host.size(), host.stride()
    )
    return tensor


def _new(host):
    if _limits and host.nbytes > min(_limits):
        spent.refused += 1
        raise torch.OutOfMemoryError(f"The simulated GPU is out of memory: {host.nbytes} bytes were asked for.")
    return _bind(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _blank(tensor, device):
    return torch.empty_strided(tensor.size(), tensor.stride(), dtype=tensor.dtype, device=device)


def _needs_the_host(op, args, kwargs, tensors):
    """Whether CUDA would wait for the stream here. It raises where CUDA would refuse a host tensor."""
    packet, on_host = op.overloadpacket, [tensor for tensor in tensors if tensor.is_cpu]
    if packet is aten.copy_:
        non_blocking = len(args) > 2 and args[2]
        return args[0].is_cpu or (args[1].is_cpu and not non_blocking)
    if packet in (aten.index, aten._index_put_impl_) and not args[0].is_cpu:
        return any(index.is_cpu or index.dtype == torch.bool for index in args[1] if index is not None)
    if any(tensor.dim() or (op._schema.is_mutable and tensor is args[0]) for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {KIND}:0 and cpu.")
    if torch.Tag.dynamic_output_shape in op.tags:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags


def _defer(call, values):
    """Learns the outputs' shapes on the meta device, and leaves the work to the backlog."""
    shapes = tree_map_only(torch.Tensor, partial(_blank, device="meta"), values)
    foreseen = call(tree_map_only(torch.device, lambda _: torch.device("meta"), shapes))
    arguments = {id(shape): value for shape, value in zip(shapes, values)}

    def output(shape):
        if id(shape) not in arguments:
            return _blank(shape, "cpu")
        given = arguments[id(shape)]
        return given if given.shape == shape.shape else given.resize_(shape.shape)

    outputs = tree_map_only(torch.Tensor, output, foreseen)

    def fill():
        for target, value in zip(tree_leaves(outputs), tree_leaves(call(values))):
            # The meta device and the CPU disagree on which unused outputs to leave out.
            if all(isinstance(t, torch.Tensor) and t.numel() for t in (target, value)) and target is not value:
                target.copy_(value)

    backlog.append(fill)
    return outputs


def _on_the_cpu(op, args, kwargs):
    """The operator to call, and its keywords. The device draws from a generator of its own."""
    slots = op._schema.arguments
    if any(slot.name == "generator" and slot.kwarg_only for slot in slots):
        kwargs = kwargs | {"generator": kwargs.get("generator") or _generator}
    # torch unwraps a scalar on its way to Python, and then only another overload takes it.
    unwrapped = any(isinstance(arg, int | float) and str(slot.type) == "Tensor" for arg, slot in zip(args, slots))
    return op.overloadpacket if unwrapped else op, kwargs


def _kernel(op, *args, **kwargs):
    operator, kwargs = _on_the_cpu(op, args, kwargs)
    given, structure = tree_flatten((args, kwargs))
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    if waited := _needs_the_host(op, args, kwargs, tensors):
        Module.synchronize()
    launches = op.overloadpacket not in FREE and op is not aten._local_scalar_dense.default
    spent.kernels += launches * (1 + len(tensors) // 128)  # CUDA's cat and foreach take tensors in batches

    def to_host(value):
        if isinstance(value, torch.Tensor):
            return behind(value) if not value.is_cpu else value if waited else value.clone()
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def call(values):
        positional, named = tree_unflatten(values, structure)
        return operator(*positional, **named)

    values = [to_host(value) for value in given]
    originals = {id(value): original for value, original in zip(values, given)}
    result = _defer(call, values) if launches and backlog.entries else call(values)
    for host, tensor in zip(values, given):
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            if (host.shape, host.data_ptr()) != (tensor.shape, tensor.data_ptr()):  # it was resized
                _bind(tensor, host)
    return tree_map_only(torch.Tensor, lambda out: originals[id(out)] if id(out) in originals else _new(out), result)


def _operators():
    """Those with a CPU kernel, and those that CUDA runs as one kernel though the CPU composes them."""
    composed = ("aten::_foreach_", "aten::copy_.", "aten::convolution.", "aten::convolution_backward.")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            if f"{name}.".startswith(composed) or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
                packet, _, overload = name.removeprefix("aten::").partition(".")
                yield getattr(getattr(aten, packet), overload or "default")


def _copy_storages_as_tensors():
    """For `deepcopy` and `torch.load`: torch would ask a native allocator for the new storage, and there is none."""
    clone, to = torch.UntypedStorage.clone, torch.UntypedStorage.to

    def copied(storage, device):
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (len(storage),), (1,))
        return whole.to(device, copy=True).untyped_storage()

    def moved(storage, *, device, non_blocking=False):
        if torch.device(device).type == KIND:
            return copied(storage, device)
        return to(storage, device=device, non_blocking=non_blocking)

    torch.UntypedStorage.clone = lambda s: copied(s, s.device) if s.device.type == KIND else clone(s)
    torch.UntypedStorage.to = moved


def register():
    """Returns the library, which must stay alive."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(KIND, Module())
    library = torch.library.Library("aten", "IMPL")
    for op in _operators():
        only_metadata = op.is_view or op.overloadpacket in (aten.set_, aten.is_set_to)
        library.impl(op, partial(op.redispatch, CPU_KEYS) if only_metadata else partial(_kernel, op), "PrivateUse1")
    # So that moving a module keeps its Parameter objects, as a move to CUDA does.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", lambda one, other: one.layout == other.layout, key)
    _copy_storages_as_tensors()
    # If the test process has run a backward pass before it forked, autograd has no thread for a new device.
    torch.autograd.set_multithreading_enabled(False)
    threading.Thread(target=backlog.serve, name="simulated-gpu", daemon=True).start()
    return library
