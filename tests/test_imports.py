"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Each may import from its own line and from those above it.
LAYERS = [
    "text files limits progress timing _C",
    "kernels",
    "ops",
    "data nn optim",
    "models",
    "options request recommendations explanation metrics storage replay distributed plots",
    "ranker validation",
    "live evaluation explaining output",
    "recommender",
    "checkpoints training fitting blending",
    "comparison profiling",
    "cli __main__ __init__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def imported(node):
    """The parts of fastrec that are imported at run time."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            yield from path[1:2] if path[0] == "fastrec" else ()
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


def test_no_part_imports_from_a_later_layer():
    edges = set()
    for path in {
        x.resolve() for folder in ("fastrec", "kernels") for x in ROOT.glob(f"{folder}/**/*.py")
    }:
        part = (
            str(path.relative_to(ROOT)).removeprefix("fastrec/").removesuffix(".py").split("/")[0]
        )
        edges |= {
            (part, other) for other in imported(ast.parse(path.read_text())) if other in LEVEL
        }
    assert ("models", "nn") in edges
    assert not [(a, b) for a, b in edges if LEVEL[a] < LEVEL[b] or {a, b} == {"nn", "data"}]


def loaded(code):
    output = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    )
    return {name.partition(".")[0] for name in output.decode().split()}


def test_heavy_packages_load_only_on_use():
    heavy = {"duckdb", "numba", "triton", "sklearn", "scipy", "matplotlib", "pandas"}
    assert not loaded("import fastrec.cli") & (heavy | {"torch", "numpy"})
    assert not loaded("import fastrec.nn, fastrec.ops, fastrec.models") & (
        heavy | {"rich", "safetensors"}
    )
