"""A peer's seconds from a TSV file to the end of its first step. Runs in its own environment."""

import os
import sys
import time
from pathlib import Path

import torch

from benchmarks.peer_sasrec import rectools_model


def recbole(path: Path) -> float:
    """Its GRU4Rec. Putting the file into its own format is not counted."""
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.model.sequential_recommender import GRU4Rec

    os.chdir(path.parent)
    Path("log").mkdir()
    rows = path.read_text().partition("\n")[2]
    Path("log/log.inter").write_text("user_id:token\titem_id:token\ttimestamp:float\n" + rows)
    settings = {"data_path": ".", "train_neg_sample_args": None, "MAX_ITEM_LIST_LENGTH": 20}
    settings |= {
        "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
        "train_batch_size": 128,
    }
    sys.argv[1:], began = [], time.perf_counter()
    config = Config("GRU4Rec", "log", config_dict=settings)
    train = data_preparation(config, create_dataset(config))[0]
    model = GRU4Rec(config, train.dataset)
    model.calculate_loss(next(iter(train))).backward()
    torch.optim.Adam(model.parameters()).step()
    return time.perf_counter() - began


def rectools(path: Path) -> float:
    """Its SASRec."""
    import pandas as pd
    from rectools.dataset import Dataset

    model, began = rectools_model(100, 20, 1, []), time.perf_counter()
    events = (
        pd.read_csv(path, sep="\t").rename(columns={"session_id": "user_id"}).assign(weight=1.0)
    )
    events["datetime"] = pd.to_datetime(events.pop("timestamp"), unit="s")
    model.fit(Dataset.construct(events))
    return time.perf_counter() - began


if __name__ == "__main__":
    torch.optim.Adam([torch.ones(1)])  # which imports a second's worth of torch
    print({"recbole": recbole, "rectools": rectools}[sys.argv[1]](Path(sys.argv[2])))
