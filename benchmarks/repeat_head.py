"""SASRec with and without `nn.RepeatExplore`, in a plain training loop."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor

import fastrec
from benchmarks.harness import alone, data_file, record
from fastrec import Sessions, nn
from fastrec.data.lists import Lists

WIDTH, WINDOW, EPOCHS, SESSIONS = 64, 20, 2, 256


class Net(torch.nn.Module):
    def __init__(self, items: int, repeat: bool) -> None:
        super().__init__()
        self.items, self.places = (torch.nn.Embedding(n, WIDTH) for n in (items, WINDOW))
        for table in (self.items, self.places):
            torch.nn.init.xavier_normal_(table.weight)
        self.encoder, self.dropout = nn.CausalEncoder(WIDTH, dropout=0.3), nn.Dropout(0.3)
        self.head = (nn.RepeatExplore if repeat else nn.CatalogSoftmax)(
            WIDTH, items, False, weight=self.items.weight
        )

    def forward(self, history: Tensor) -> Tensor:
        inputs = (
            self.items(history.clamp(min=0)) * WIDTH**0.5 + self.places.weight[: history.shape[1]]
        )
        return self.encoder(self.dropout(inputs), mask=history >= 0)


def run(train: Sessions, test: Sessions, repeat: bool) -> dict[str, float]:
    torch.manual_seed(0)
    net, pieces = Net(len(train.vocabulary), repeat), train.pieces(WINDOW)
    optimizer = torch.optim.Adam(net.parameters(), 0.003, fused=True)
    sessions = Lists.of(pieces.items, pieces.lengths)
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = 0.003 if epoch < EPOCHS - 1 else 0.001
        for rows in torch.randperm(len(pieces)).split(SESSIONS):
            clicks = torch.from_numpy(sessions.pick(rows.numpy()).padded())
            history, target = clicks[:, :-1], clicks[:, 1:].masked_fill(clicks[:, 1:] < 0, -100)
            optimizer.zero_grad()
            net.head(net(history), *[history] * repeat, target).backward()
            optimizer.step()
    test, ranks = test.extending(train.vocabulary), []
    assert len(test.vocabulary) == len(train.vocabulary)
    for batch in fastrec.data.Batches(test, window=WINDOW):
        with torch.no_grad():
            states, rows = net.eval()(batch.history), torch.arange(len(batch.target))
            inputs = (
                (states, batch.history) if repeat else (states[rows, batch.stop - batch.start - 1],)
            )
            hits = net.head.topk(*inputs, 20)[1] == batch.target[:, None]
        ranks.append(F.pad(hits, (0, 1), value=True).int().argmax(1) + 1)
    found = (rank := torch.cat(ranks)) <= 20
    return {"recall@20": found.float().mean().item(), "mrr@20": (found / rank).mean().item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["diginetica", "retailrocket"])
    data = parser.parse_args().dataset
    logs = [fastrec.read_sessions(data_file(data, part)) for part in ("train", "test")]
    with alone():
        print(results := {name: run(*logs, name == "repeat") for name in ("repeat", "softmax")})
    record(f"repeat-head-{data}", results)


if __name__ == "__main__":
    main()
