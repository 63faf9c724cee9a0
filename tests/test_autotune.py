"""The tuner's choice, cache and fallbacks with a substituted timer, and each candidate's result."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

triton = pytest.importorskip("triton")

from fastrec import ops  # noqa: E402
from fastrec.kernels import autotune, catalog_scan, configs, loss, loss_chunked, topk  # noqa: E402
from tests import oracle  # noqa: E402
from tests.compile_kernels import plan_grouped_topk  # noqa: E402
from tests.test_loss import check as check_loss  # noqa: E402

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def timed_candidates(monkeypatch, tmp_path):
    """Substitute a timer under which a candidate's time is its value. Collect those timed."""
    candidates = []

    def measure_milliseconds(run, device):
        candidates.append(run.args[0])
        return run()

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FASTREC_AUTOTUNE", raising=False)
    monkeypatch.setattr(autotune, "_selected_indices", {})
    monkeypatch.setattr(autotune, "measure_milliseconds", measure_milliseconds)
    return candidates


def select_time(candidates=(3, 1, 2), key=("test",), run=float, flop_count=1e15):
    return autotune.select_candidate(key, candidates, run, flop_count, DEVICE)


def test_fastest_candidate_is_timed_once_for_each_key(timed_candidates):
    assert [select_time(), select_time()] == [1, 1]
    assert timed_candidates == [3, 1, 2]
    assert select_time((5, 6, 4), key=("other",)) == 4


def test_fixed_choice_stays_within_timing_noise(timed_candidates):
    assert select_time((100, 99)) == 100


@pytest.mark.parametrize("change", [None, "version", "device", "candidates", "damaged file"])
def test_disk_cache_is_used_only_for_the_same_setup(
    timed_candidates, monkeypatch, tmp_path, change
):
    select_time()
    autotune._selected_indices.clear()
    timed_candidates.clear()
    if change == "version":
        monkeypatch.setattr(triton, "__version__", "99.0")
    elif change == "device":
        info = autotune.get_device_info(DEVICE)._replace(name="other")
        monkeypatch.setattr(autotune, "get_device_info", lambda _: info)
    elif change == "damaged file":
        next(tmp_path.rglob(autotune.CACHE_FILE_NAME)).write_text('{"ind')
    assert select_time((3, 2, 1) if change == "candidates" else (3, 1, 2)) == 1
    assert bool(timed_candidates) == (change is not None)


@pytest.mark.parametrize("reason", ["small call", "environment", "deterministic", "capture"])
def test_fixed_choice_is_used_without_timing(timed_candidates, monkeypatch, reason):
    assert select_time() == 1
    timed_candidates.clear()
    device = DEVICE
    if reason == "environment":
        monkeypatch.setenv("FASTREC_AUTOTUNE", "0")
    elif reason == "deterministic":
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    elif reason == "capture":
        device = torch.device("cuda", 0)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    flop_count = 1e6 if reason == "small call" else 1e15
    assert autotune.select_candidate(("test",), (3, 1, 2), float, flop_count, device) == 3
    assert not timed_candidates


@pytest.mark.parametrize(
    "error",
    [triton.OutOfResources(2, 1, "memory"), torch.OutOfMemoryError(), RuntimeError("PassManager")],
)
@pytest.mark.parametrize(("failing", "expected"), [(1, 2), (3, 1)])
def test_candidate_that_does_not_fit_is_skipped(timed_candidates, error, failing, expected):
    def run(candidate):
        if candidate == failing:
            raise error
        return candidate

    assert select_time(run=run) == expected


def test_sizes_share_buckets():
    assert [autotune.bucket_size(n) for n in (1, 2, 4, 5, 1024, 1025)] == [1, 4, 4, 16, 1024, 4096]


@pytest.mark.parametrize("faster_backend", ["fused", "chunked"])
def test_tuned_loss_uses_the_faster_backend_and_leaves_no_gradient(
    timed_candidates, monkeypatch, faster_backend
):
    chunked_calls, compute_chunked_loss = [], loss_chunked.compute_loss

    def measure_milliseconds(run, device):
        run()
        return 1 if run.args[0] == faster_backend else 2

    def record_call(*arguments):
        chunked_calls.append(None)
        return compute_chunked_loss(*arguments)

    monkeypatch.setattr(autotune, "MIN_TUNED_FLOPS", 0)
    monkeypatch.setattr(autotune, "measure_milliseconds", measure_milliseconds)
    monkeypatch.setattr(loss_chunked, "compute_loss", record_call)
    case = oracle.draw(4, 3, 8, 40, device=DEVICE)
    expected = oracle.in_float64(case)
    checkpoint(ops.repeat_explore_loss, **case, backend="triton", use_reentrant=False).backward()
    oracle.losses(expected, True).mean().backward()
    oracle.assert_same_gradients(case, expected)
    assert (len(chunked_calls) > 1) == (faster_backend == "chunked")


def list_candidates(*kernels):
    """Return every (key, config) of the tables, for `kernels`."""
    entries = {(key, values) for key, values in configs.PORTABLE_CONFIGS.items()}
    entries |= {(key, x) for key, values in configs.HOPPER_CONFIGS.items() for x in values}
    return [
        pytest.param(configs.ConfigKey(*key), configs.TileConfig(*values), id=f"{key}-{values}")
        for key, values in sorted(entries)
        if key[0] in kernels
    ]


def force_config(monkeypatch, module, forced_key, config):
    """Make `module` launch `config` for `forced_key`. Return a list that records each use."""
    uses = []

    def list_configs(key, *arguments):
        if key != forced_key:
            return configs.list_configs(key, *arguments)
        uses.append(key)
        return [config]

    if DEVICE.type == "cuda" and config not in configs.list_configs(forced_key, DEVICE):
        pytest.skip("not a candidate on this GPU")
    monkeypatch.setattr(module, "list_configs", list_configs)
    return uses


def get_dtype(key):
    half_dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
    return torch.float32 if key.operands in ("split", "float32") else half_dtype


@pytest.mark.parametrize(("key", "config"), list_candidates("loss_forward", "weight_gradient"))
def test_loss_candidate_matches_oracle(monkeypatch, key, config):
    uses = force_config(monkeypatch, loss, key, config)
    case = oracle.draw(3, 4, key.width_class - 24, 600, get_dtype(key), DEVICE)
    check_loss(case, True, "triton", "sum", get_dtype(key))
    assert uses


@pytest.mark.parametrize(("key", "config"), list_candidates("scan", "scan_small"))
def test_scan_candidate_matches_oracle(monkeypatch, key, config):
    uses = force_config(monkeypatch, catalog_scan, key, config)
    monkeypatch.setattr(topk, "plan_topk", plan_grouped_topk)
    monkeypatch.setattr(catalog_scan, "MAX_SMALL_BATCH", 16 if key.kernel == "scan_small" else 0)
    case = oracle.draw(2, 0, key.width_class - 24, 900, get_dtype(key), DEVICE)
    hidden, weight = case["hidden"], case["weight"]
    if key.operands == "int8":
        result = ops.CatalogIndex(weight, backend="triton").topk(hidden, 2)
    else:
        result = ops.linear_topk(hidden, weight, 2, backend="triton")
    oracle.assert_ranks(result, hidden.cpu().double() @ weight.cpu().double().T)
    assert uses
