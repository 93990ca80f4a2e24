"""Training accuracy reads 1/N of the truth: a rank's own count is divided by the whole dataset's size.

The job trains well, and only a printed number is wrong, so nothing in the running job shows it.
"""

import digits
import plain_ddp
import torch
import torch.distributed as dist
import torch.nn.functional as F

GLOBAL_BATCH = 64

args = plain_ddp.start(__doc__)
model = plain_ddp.wrap(digits.network(), args.device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
loader = plain_ddp.loader(digits.TRAIN, GLOBAL_BATCH // dist.get_world_size())

for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    correct = torch.zeros((), device=args.device)
    for images, labels in loader:
        logits, labels = model(images.to(args.device)), labels.to(args.device)
        correct += (logits.argmax(1) == labels).sum()
        optimizer.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
    if args.fixed:
        dist.all_reduce(correct)
    if dist.get_rank() == 0:
        print(f"training accuracy: {100 * correct.item() / len(digits.TRAIN):.3f}%")
