"""A repeat head on someone else's encoder: here an LSTM over padded sessions."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import fastrec

torch.manual_seed(0)
log = fastrec.data.simulate_shop(sessions=3000, items=200)
sessions = torch.from_numpy(log.items + 1).long().split(log.lengths.tolist())  # item 0 pads
items, width = len(log.vocabulary) + 1, 32

embedding, encoder = nn.Embedding(items, width), nn.LSTM(width, width, batch_first=True)
head = fastrec.nn.RepeatExplore(width, items, weight=embedding.weight, padding=0, ignore_index=0)
optimizer = torch.optim.Adam(nn.ModuleList([embedding, encoder, head]).parameters(), 0.01)

for first in range(200, len(sessions), 32):
    clicks = pad_sequence(sessions[first : first + 32], batch_first=True)
    history, target = clicks[:, :-1], clicks[:, 1:]
    loss = head(encoder(embedding(history))[0], history, target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

history = pad_sequence([x[:-1] for x in sessions[:200]], batch_first=True)
scores, best = head.topk(encoder(embedding(history))[0], history, 20)
target = torch.stack([x[-1:] for x in sessions[:200]])
print("hit rate", (best == target).any(1).float().mean().item())
