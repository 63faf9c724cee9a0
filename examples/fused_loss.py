"""The fused loss in a plain transformer: one line changes, and no [B, L, items] tensor is built."""

import torch
import torch.nn.functional as F
from torch import nn

from fastrec import ops

ITEMS, WIDTH, LENGTH = 5000, 32, 12  # item 0 pads

torch.manual_seed(0)
embedding = nn.Embedding(ITEMS, WIDTH)
nn.init.normal_(embedding.weight, std=0.05)
encoder = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0, batch_first=True)
optimizer = torch.optim.Adam([*embedding.parameters(), *encoder.parameters()], 0.01)
causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)

for step in range(40):
    clicks = torch.randint(1, 80, (32, 1)) + torch.arange(LENGTH + 1)
    clicks[torch.arange(LENGTH + 1) >= torch.randint(2, LENGTH, (32, 1))] = 0
    states, target = encoder(embedding(clicks[:, :-1]), causal), clicks[:, 1:]
    loss = ops.linear_cross_entropy(states, embedding.weight, target, ignore_index=0)
    if step == 0:
        before = F.cross_entropy((states @ embedding.weight.T).mT, target, ignore_index=0)
        torch.testing.assert_close(loss, before)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

scores, items = ops.linear_topk(states[:, 0], embedding.weight, 1)
print("hit rate", (items[:, 0] == target[:, 0]).float().mean().item())
