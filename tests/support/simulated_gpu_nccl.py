"""The simulated GPU's "nccl". Collectives join the device's backlog, and meet through files in the run's folder.

So they use neither the store nor gloo, and a dead peer is noticed by nobody.
"""

import pickle
import threading
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.cuda.nccl
import torch.distributed as dist

from support.simulated_gpu_device import KIND, Module, backlog, behind, spent

native = torch._C._distributed_c10d
REDUCE = {
    dist.ReduceOp.SUM: lambda stacked: stacked.sum(0),
    dist.ReduceOp.AVG: lambda stacked: stacked.sum(0) / len(stacked),
    dist.ReduceOp.PRODUCT: lambda stacked: stacked.prod(0),
    dist.ReduceOp.MIN: lambda stacked: stacked.amin(0),
    dist.ReduceOp.MAX: lambda stacked: stacked.amax(0),
}
# torch keeps only the native halves of these alive.
_backends = []
_receipts = deque(maxlen=1000)


def block_for_ever(*_, **__):
    threading.Event().wait()


class Backend(native.ProcessGroupGloo):
    """torch needs a native backend object here. Nothing is sent through it."""

    Options = SimpleNamespace
    wire = None

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self.group_name, self.enqueued = options.group_name, 0
        # Names start again after `destroy_process_group`.
        self.prefix = f"{self.group_name}-{sum(other.group_name == self.group_name for other in _backends)}"
        _backends.append(self)

    def exchange(self, number, signature, mine):
        """Every rank's tensor for this group's collective of that number, if they all call the same one."""
        files = [self.wire / f"{self.prefix}-{number}-{rank}" for rank in range(self.size())]
        draft = files[self.rank()].with_suffix(".draft")
        draft.write_bytes(pickle.dumps((signature, mine.flatten().clone().view(torch.uint8).numpy())))
        draft.rename(files[self.rank()])
        while not all(file.exists() for file in files):
            time.sleep(0.002)
        signatures, payloads = zip(*(pickle.loads(file.read_bytes()) for file in files))
        if set(signatures) != {signature}:
            block_for_ever()
        (self.wire / f"{self.prefix}-{number - 1}-{self.rank()}").unlink(missing_ok=True)  # all have read it
        if not mine.numel():
            return mine.new_empty((self.size(), 0))
        return torch.stack([torch.from_numpy(payload).view(mine.dtype) for payload in payloads])


class Receipt(dist.Work):
    """Later kernels queue behind the collective anyway, so only a barrier's `wait` holds the host."""

    def __init__(self, outputs, holds_the_host):
        super().__init__()
        self.outputs, self.holds_the_host, self.done = outputs, holds_the_host, False

    def wait(self, timeout=None):
        if self.holds_the_host:
            Module.synchronize()
        return True

    def is_completed(self):
        return self.done

    def get_future(self):
        future = torch.futures.Future()
        future.set_result(self.outputs)
        return future


def _enqueue(group, name, given, outputs, results):
    """`results` maps the ranks' flattened tensors, stacked, to one value for each output."""
    if any(tensor.is_cpu for tensor in (given, *outputs)):
        raise ValueError("Tensors must be CUDA and dense")
    if not given.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    backend = dist.ProcessGroup.unbox(group)._get_backend(torch.device(KIND))
    backend.enqueued += 1
    spent.kernels += 1
    number, mine, targets = backend.enqueued, behind(given), [behind(output) for output in outputs]
    receipt = Receipt(outputs, holds_the_host=name == "barrier")
    _receipts.append(receipt)

    def complete():
        stacked = backend.exchange(number, (name, mine.numel(), str(mine.dtype)), mine)
        for target, value in zip(targets, results(stacked)):
            target.copy_(value.reshape(target.shape))
        receipt.done = True

    backlog.append(complete)
    return receipt.boxed()


# These are named after the c10d operators, whose schemas give the arguments.


def allreduce_(tensors, group, op, *_):
    reduce = REDUCE[dist.ReduceOp.RedOpType(op.op())]
    return tensors, _enqueue(group, f"all_reduce {op.op()}", tensors[0], tensors, lambda every: [reduce(every)])


def broadcast_(tensors, group, root, *_):
    return tensors, _enqueue(group, f"broadcast {root}", tensors[0], tensors, lambda every: [every[root]])


def allgather_(outputs, inputs, group, *_):
    return outputs, _enqueue(group, "all_gather", inputs[0], outputs[0], torch.unbind)


def _allgather_base_(output, given, group, *_):
    return output, _enqueue(group, "all_gather", given, [output], lambda every: [every])


def barrier(_, group, *__):
    return _enqueue(group, "barrier", torch.empty(0, device=KIND), [], lambda every: [])


def register():
    """Returns the library, which must stay alive."""
    Backend.wire = Path("simulated-nccl").resolve()
    Backend.wire.mkdir(exist_ok=True)
    vars(dist.distributed_c10d).update(ProcessGroupNCCL=Backend, _NCCL_AVAILABLE=True)
    dist.Backend.default_device_backend_map[KIND] = "nccl"
    dist.Backend.backend_capability["nccl"] = [KIND]  # and so torch itself refuses host tensors
    torch.cuda.nccl.version = lambda: (2, 21, 5)  # torch logs it when a collective raises
    native._dump_nccl_trace_json = block_for_ever  # as the real one can: it queries CUDA events
    of_other_backends = dist.ProcessGroup._get_sequence_number_for_group

    def sequence_number(group):
        if any(device.type == KIND for device in group._device_types):
            return group._get_backend(torch.device(KIND)).enqueued
        return of_other_backends(group)

    dist.ProcessGroup._get_sequence_number_for_group = sequence_number
    library = torch.library.Library("c10d", "IMPL")
    for kernel in (allreduce_, broadcast_, allgather_, _allgather_base_, barrier):
        library.impl(kernel.__name__, kernel, "PrivateUse1", allow_override=True)
    return library
