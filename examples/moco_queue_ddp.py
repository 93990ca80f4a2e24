"""MoCo v2 with a queue that takes each rank's own keys, so DDP's broadcast throws away all but rank 0's.

ddp-guard run -- torchrun --nproc-per-node 4 examples/moco_queue_ddp.py
"""

import copy

import digits
import plain_ddp
import torch
import torch.distributed as dist
import torch.nn.functional as F
from contrastive import FEATURES, TEMPERATURE, TwoViews, neighbour_accuracy

import lightning_ddp_guard as guard

GLOBAL_BATCH, QUEUE = 64, 512


class MoCo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = digits.network(FEATURES)
        self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(QUEUE, FEATURES)))
        self.register_buffer("pointer", torch.tensor(0))

    def forward(self, first, second):
        for slow, fast in zip(self.key_encoder.parameters(), self.encoder.parameters()):
            slow.lerp_(fast.detach(), 0.01)
        queries, keys = F.normalize(self.encoder(first)), F.normalize(self.key_encoder(second))
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], dim=1)
        self.enqueue(guard.gather(keys) if args.fixed else keys)
        return F.cross_entropy(logits / TEMPERATURE, logits.new_zeros(len(logits), dtype=torch.long))

    def enqueue(self, keys):
        start = int(self.pointer)
        self.queue[start : start + len(keys)] = keys
        self.pointer.fill_((start + len(keys)) % QUEUE)


args = plain_ddp.start(__doc__, epochs=5)
model = plain_ddp.wrap(MoCo(), args.device)
optimizer = torch.optim.SGD(model.module.encoder.parameters(), lr=0.01, momentum=0.9)
loader = plain_ddp.loader(TwoViews(), GLOBAL_BATCH // dist.get_world_size())

for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for views in loader:
        optimizer.zero_grad()
        model(*(view.to(args.device) for view in views)).backward()
        optimizer.step()

plain_ddp.say("nearest-neighbour accuracy", neighbour_accuracy(model.module.encoder.cpu()))
