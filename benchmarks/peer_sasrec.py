"""A peer's SASRec, for benchmarks.sasrec. Runs in that peer's own environment.

Only its steps are timed, so its data loader costs it nothing.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastrec.timing import seconds

SEQUENCES, STEPS = 128, 8


def speed(model: torch.nn.Module, loss: Callable[[], Tensor], targets: int) -> float:
    optimizer = torch.optim.Adam(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    step()
    return targets / seconds(step, 5)


def recbole_model(items: int, width: int, window: int) -> torch.nn.Module:
    from recbole.model.sequential_recommender import SASRec

    fields = {"ITEM_ID_FIELD": "item", "LIST_SUFFIX": "_list", "ITEM_LIST_LENGTH_FIELD": "length"}
    sizes = {"hidden_size": width, "inner_size": width, "MAX_ITEM_LIST_LENGTH": window}
    blocks = {"n_layers": 2, "n_heads": 1, "hidden_act": "relu", "layer_norm_eps": 1e-8}
    rest = {"NEG_PREFIX": "neg_", "device": "cpu", "loss_type": "CE", "initializer_range": 0.02}
    config = defaultdict(float, fields | sizes | blocks | rest)
    return SASRec(config, SimpleNamespace(num=lambda _: items + 1))


def recbole_batch(sessions: list[list[int]], window: int) -> dict[str, Tensor]:
    """It learns from one prefix a row, and pads with item 0."""
    rows = [x[-window - 1 :] for x in sessions]
    history = torch.tensor([x[:-1] + [-1] * (window + 1 - len(x)) for x in rows]) + 1
    batch = {"item_list": history, "length": (history > 0).sum(1)}
    batch["item"] = torch.tensor([x[-1] + 1 for x in rows])
    return batch


def recbole(sessions: list[list[int]], items: int, width: int, window: int) -> float:
    model, batch = (
        recbole_model(items, width, window),
        recbole_batch(sessions[: 20_480 // window], window),
    )
    return speed(model, lambda: model.calculate_loss(batch), len(batch["item"]))


def replay(sessions: list[list[int]], items: int, width: int, window: int) -> float:
    from replay.data import FeatureHint, FeatureType
    from replay.data.nn import TensorFeatureInfo, TensorSchema
    from replay.nn.sequential import SasRec

    kind = {"feature_type": FeatureType.CATEGORICAL, "feature_hint": FeatureHint.ITEM_ID}
    sizes = {"embedding_dim": width, "padding_value": items, "cardinality": items}
    schema = TensorSchema([TensorFeatureInfo("item_id", is_seq=True, **kind, **sizes)])
    model = SasRec.from_params(schema, width, 1, 2, window, 0.0)
    padded = torch.tensor([([items] * window + x)[-window - 1 :] for x in sessions[:SEQUENCES]])
    real = padded[:, :-1] != items
    inputs = {"item_id": padded[:, :-1]}, real
    labels = {"positive_labels": padded[:, 1:, None], "target_padding_mask": real[..., None]}
    return speed(model, lambda: model(*inputs, **labels)["loss"], int(real.sum()))


def rectools_model(width: int, window: int, steps: int, record: list, **options: Any) -> Any:
    """It adds each step's loss, seconds and number of targets to `record`."""
    from pytorch_lightning import Callback, Trainer
    from rectools.models import SASRecModel

    class Clock(Callback):
        def on_train_batch_start(self, *_):
            self.began = time.perf_counter()

        def on_train_batch_end(self, trainer, module, outputs, batch, number):
            taken = time.perf_counter() - self.began
            record.append((outputs["loss"].item(), taken, int((batch["y"] != 0).sum())))

    def trainer() -> Trainer:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        return Trainer(max_steps=steps, accelerator="cpu", callbacks=[Clock()], **quiet)

    sizes = {"n_factors": width, "n_heads": 1, "session_max_len": window, "batch_size": SEQUENCES}
    return SASRecModel(**sizes, dropout_rate=0, get_trainer_func=trainer, **options)


def rectools_dataset(sessions: list[list[int]]) -> Any:
    import pandas as pd
    from rectools.dataset import Dataset

    rows = [(s, item, 1.0) for s, clicks in enumerate(sessions) for item in clicks]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "weight"])
    events["datetime"] = pd.to_datetime(events.index, unit="s")
    return Dataset.construct(events)


def rectools(sessions: list[list[int]], items: int, width: int, window: int) -> float:
    rectools_model(width, window, STEPS, steps := []).fit(rectools_dataset(sessions))
    return sum(targets / taken for _, taken, targets in steps[2:]) / len(steps[2:])


if __name__ == "__main__":
    peers = {"recbole": recbole, "replay": replay, "rectools": rectools}
    print(peers[sys.argv[1]](*torch.load(sys.argv[2])))
