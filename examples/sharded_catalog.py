"""A catalog sharded by rows: torchrun --standalone --nproc-per-node 2 sharded_catalog.py"""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.nn.parallel import DistributedDataParallel

from fastrec.nn import ShardedCatalog

cuda = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
dist.init_process_group("nccl" if cuda else "gloo", device_id=device if cuda else None)
torch.manual_seed(dist.get_rank())

catalog = ShardedCatalog(32, 4000, device=device, std=0.3)  # no rank holds all 4,000 rows
encoder = DistributedDataParallel(torch.nn.Linear(32, 32, device=device))
# An optimiser needs DTensors and plain tensors in groups of their own.
optimizer = torch.optim.Adam([{"params": x.parameters()} for x in (catalog, encoder)], 0.03)

for _ in range(100):
    clicked = 40 * torch.randint(99, (64,), device=device)  # each rank has its own batch
    states = encoder(catalog.lookup(clicked))
    loss = catalog.cross_entropy(states, clicked + 40)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

checkpoint.save({"catalog": catalog.state_dict()}, checkpoint_id="catalog")
scores, items = catalog.topk(states, 1)
if dist.get_rank() == 0:
    print("hit rate", (items[:, 0] == clicked + 40).float().mean().item())
dist.destroy_process_group()
