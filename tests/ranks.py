"""What each of two ranks checks against the work of one process. `test_distributed` starts it."""

import importlib.util
import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.testing import assert_close

import fastrec
from fastrec import Sessions, nn, ops, training
from fastrec.checkpoints import Checkpoint
from fastrec.data import simulate_shop
from fastrec.distributed import Ranks
from tests import oracle

TRAIN, TEST = simulate_shop(150, 60).split_by_time("14d")
QUIET = {"width": 8, "dropout": 0.0, "epochs": 2, "batch_size": 61, "progress": False}
MODELS = {
    "repeatnet": {},
    "repeatnet, sampled": {"negatives": 9},
    "gru4rec": {"negatives": 9, "embedding_dropout": 0.0, "batch_size": 7},
    "narm": {"embedding_dropout": 0.0, "valid": True},
    "sasrec": {"window": 3},
    "preprec": {"window": 3},
    "isrec": {},
}


def gradients(name, distributed, log=TRAIN):
    """Of every step, with weights that stand still so that rounding cannot build up."""
    model, steps, real = name.partition(",")[0], [], training.train_step
    options = QUIET | MODELS[name] | {"lr": 1e-30}
    if model == "isrec":
        ids = log.vocabulary.ids
        options["items"] = pytest.importorskip("pandas").DataFrame(
            {"id": ids, "tag": [x[:3] for x in ids]}
        )

    def step(module, *rest):
        loss = real(module, *rest)
        steps.append(
            [loss, *(x.grad.to_dense() for x in module.parameters() if x.grad is not None)]
        )
        return loss

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "train_step", step)
        fastrec.fit(model, log, distributed=distributed, **options)
    return steps


def same_gradients(name, log=TRAIN):
    assert_close(gradients(name, True, log), gradients(name, False, log), rtol=1e-5, atol=1e-5)


def a_rank_without_rows():
    for name in ("repeatnet, sampled", "gru4rec", "sasrec"):
        same_gradients(name, Sessions.from_lists([["a", "b"]]))


def evaluation_and_equal_replicas():
    rec = fastrec.fit("repeatnet", TRAIN, **QUIET | {"dropout": 0.3})
    Ranks.join(torch.device("cpu")).agree(
        {"weights": fastrec.storage.checksum(rec.model.state_dict())}
    )
    for options in ({"batch_size": 13}, {"negatives": 5, "batch_size": 13}, {}):
        assert rec.evaluate(TEST, 5, distributed=True, **options) == rec.evaluate(
            TEST, 5, **options
        )


def unequal_ranks_are_refused():
    with pytest.raises(ValueError, match="differ in seed"):
        fastrec.fit("sasrec", TRAIN, seed=dist.get_rank(), **QUIET)


def sharded(first_rows, items=23):
    """Rank 0 has the first rows of a batch, and with them a shorter history."""
    case, rank = oracle.draw(14, 6, 5, items), dist.get_rank()
    case["history"][:first_rows, 4:], case["target"][4::5] = -1, -100
    with torch.no_grad():
        case["bias"][0] = (-1e9 if first_rows else -torch.inf) if items > 3 else 0
        case["target"][case["target"] == 0] = 1
    catalog, rows = (
        nn.ShardedCatalog(5, items, bias=True),
        slice(first_rows, None) if rank else slice(first_rows),
    )
    for name in ("weight", "bias"):
        getattr(catalog, name).to_local().detach().copy_(case[name].detach()[catalog.own])
    own = {name: x[rows] for name, x in case.items() if name not in ("weight", "bias")}
    for name in ("history", "repeat_scores"):
        own[name] = own[name][:, : 6 if rank else 4]
    table, leaves = (
        oracle.pick(case, "weight", "bias"),
        oracle.pick(case, "hidden", "repeat_scores", "gate"),
    )

    def agree(loss, expected):
        mean = loss.detach() / 2
        dist.all_reduce(mean)
        assert_close(mean, expected.detach(), rtol=1e-5, atol=1e-5)
        options = {"allow_unused": True, "materialize_grads": True, "retain_graph": True}
        wanted = torch.autograd.grad(expected, [*table.values(), *leaves.values()], **options)
        catalog.zero_grad()
        loss.backward(retain_graph=True)
        for parameter, grad in zip(catalog.parameters(), wanted, strict=False):
            assert_close(parameter.grad.to_local(), grad[catalog.own], rtol=1e-5, atol=1e-5)
        for leaf, grad in zip(leaves.values(), wanted[2:], strict=True):
            found, leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, None
            assert_close(found[rows] / 2, grad[rows], rtol=1e-5, atol=1e-5)

    agree(catalog.repeat_explore_loss(**own), ops.repeat_explore_loss(**case))
    looked_up = case["weight"][case["history"]] * (case["history"] >= 0)[..., None]
    agree(
        catalog(own["hidden"] + catalog.lookup(own["history"]).sum(1), own["target"]),
        ops.linear_cross_entropy(case["hidden"] + looked_up.sum(1), target=case["target"], **table),
    )
    del own["target"], case["target"]
    stock = torch.arange(items) % 5 != 2
    for k in (3, 30):
        best = ops.linear_topk(
            case["hidden"], k=k, exclude=case["history"], available=stock, **table
        )
        assert_close(
            catalog.topk(own["hidden"], k, own["history"], available=stock), [x[rows] for x in best]
        )
        best = ops.repeat_explore_topk(**case, k=k, available=stock)
        assert_close(
            catalog.repeat_explore_topk(**own, k=k, available=stock), [x[rows] for x in best]
        )
    catalog(torch.ones(rank, 5, requires_grad=bool(rank)), torch.ones(rank).long()).backward()
    with pytest.raises(IndexError, match="items holds 99"):
        catalog.lookup(torch.tensor([99 * rank]))


def shards_are_halves_and_are_saved():
    torch.manual_seed(0)
    catalog = nn.ShardedCatalog(4, 1001)
    optimizer = torch.optim.Adam(catalog.parameters())
    catalog(torch.ones(3, 4), torch.arange(3)).backward()
    optimizer.step()
    state = optimizer.state[catalog.weight]
    for held in (catalog.weight, catalog.weight.grad, state["exp_avg"], state["exp_avg_sq"]):
        assert held.to_local().untyped_storage().nbytes() <= 0.51 * 1001 * 4 * 4
    checkpoint.save(catalog.state_dict(), checkpoint_id="shards")
    fresh, whole = (
        nn.ShardedCatalog(4, 1001, device="meta").to_empty(device="cpu"),
        {"weight": torch.empty(1001, 4)},
    )
    for target in (fresh.state_dict(), whole):
        checkpoint.load(target, checkpoint_id="shards")
    assert_close(fresh.weight.to_local(), catalog.weight.to_local())
    assert_close(whole["weight"][catalog.own], catalog.weight.to_local())
    assert whole["weight"][:500].sub(whole["weight"][501:]).std() > 0.01


CHECKS = {
    name: partial(same_gradients, name)
    for name in MODELS
    if name != "isrec" or importlib.util.find_spec("duckdb")
}
CHECKS |= {f"sharded {sizes}": partial(sharded, *sizes) for sizes in ((5, 23), (0, 23), (9, 3))}
for check in (
    a_rank_without_rows,
    evaluation_and_equal_replicas,
    unequal_ranks_are_refused,
    shards_are_halves_and_are_saved,
):
    CHECKS[check.__name__] = check


def restart():
    """Rank 1 dies in the third epoch of the first attempt."""
    first, real, saves = (
        os.environ["TORCHELASTIC_RESTART_COUNT"] == "0",
        training.Trainer._epoch,
        [],
    )
    Checkpoint.save = lambda *x, save=Checkpoint.save: saves.append(len(x[1].history)) or save(*x)

    def epoch(trainer, parts, number, advance):
        if first and number == 2 and dist.get_rank() == 1:
            dist.barrier()
            os._exit(1)
        if first and number == 2:
            dist.barrier()
        return real(trainer, parts, number, advance)

    training.Trainer._epoch, options = epoch, QUIET | {"epochs": 4, "dropout": 0.3}
    resumed = fastrec.fit("repeatnet", TRAIN, checkpoint="run", **options)
    assert saves == ([] if dist.get_rank() else [3, 4])
    whole = fastrec.fit("repeatnet", TRAIN, **options)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    print("resumed")


if __name__ == "__main__" and sys.argv[1:]:
    restart()
elif __name__ == "__main__":
    rank, faults = Ranks.join(torch.device("cpu")).rank, {}
    for name, check in CHECKS.items():
        try:
            faults[name] = check()
        except Exception:
            faults[name] = traceback.format_exc()
            break  # the ranks may be out of step
        finally:
            Path(f"{rank}.json").write_text(json.dumps(faults))
