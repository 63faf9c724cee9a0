import os

import pytest
import torch
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores, and waiting threads spin
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

ROUTES = ["reference", "cpu", "tiled", "triton"]


def pytest_collection_modifyitems(items):
    """Start the longest tests first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.name != "test_kernel_builds.py")


class Route:
    """A way to run the ops: `backend=` and the device of its tensors."""

    def __init__(self, name):
        self.name = name
        self.backend = "cpu" if name == "tiled" and not torch.cuda.is_available() else name
        on_gpu = name in ("triton", "tiled") and torch.cuda.is_available()
        self.device = "cuda" if on_gpu else "cpu"
        if name == "tiled" and on_gpu:
            self.backend = "triton"

    def skip_unless_it_runs(self, dtype):
        if self.name == "triton" and self.device == "cpu" and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter cannot multiply bfloat16: needs a GPU")


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    """Each backend. Triton runs on a GPU if there is one, else in its interpreter."""
    from fastrec.ops import _tiled, catalog

    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "cpu":
        monkeypatch.setattr(catalog, "_CPU_HAS_AMX", False)
    if request.param == "tiled":
        monkeypatch.setattr(catalog, "choose", lambda *_: "tiled")
        monkeypatch.setattr(_tiled, "TILES", dict.fromkeys(("cpu", "cuda"), (32, 2048)))
    return Route(request.param)
