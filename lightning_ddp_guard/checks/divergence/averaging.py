"""The collectives of the gradient repair. Tensors may lie on the host whatever the backend takes."""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.blocks.collectives import add_up, collective_device

BUCKET_BYTES = 16 << 20
Bucket = list[tuple[Tensor, int]]  # each tensor, with its gradient's number of sparse dimensions


def take_rank_zeros(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        shared = tensor.detach().to(collective_device() if tensor.is_cpu else tensor.device).contiguous()
        dist.broadcast(shared, src=0)
        tensor.data.copy_(shared)


def layouts(tensors: Sequence[Tensor]) -> list[int]:
    """0 for no gradient, 1 for a dense one, and more for a sparse one."""
    return [0 if t.grad is None else 1 + (t.grad.sparse_dim() if t.grad.is_sparse else 0) for t in tensors]


@torch.no_grad()
def average_gradients(tensors: Sequence[Tensor], agreed_layouts: Sequence[int]) -> None:
    """A rank that did not use a tensor gives zeros, and gets the layout that the others use."""
    for bucket in _buckets([(tensor, layout - 1) for tensor, layout in zip(tensors, agreed_layouts) if layout]):
        flat = torch.cat([(torch.zeros_like(t) if t.grad is None else t.grad.to_dense()).flatten() for t, _ in bucket])
        means = add_up(flat.div_(dist.get_world_size()), None).split([tensor.numel() for tensor, _ in bucket])
        for (tensor, sparse_dim), part in zip(bucket, means):
            mean = torch.empty_like(tensor).copy_(part.view(tensor.shape))
            tensor.grad = mean.to_sparse(sparse_dim) if sparse_dim else mean


def _buckets(entries: Bucket) -> Iterator[Bucket]:
    bucket: Bucket = []
    size = 0
    for tensor, sparse_dim in entries:
        if bucket and (
            size > BUCKET_BYTES or (tensor.dtype, tensor.device) != (bucket[0][0].dtype, bucket[0][0].device)
        ):
            yield bucket
            bucket, size = [], 0
        bucket.append((tensor, sparse_dim))
        size += tensor.nbytes
    yield from [bucket] if bucket else []
