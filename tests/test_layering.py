"""Imports point one way, and the driver never imports a backend."""

import ast
from pathlib import Path

import nndriver

LAYERS = [
    "v1",
    "errors",
    "limits",
    "budget",
    "model",
    "operators",
    "formats",
    "graph",
    "runtime",
    "transport",
    "client",
    "service",
    "supervision",
    "hal",
    "interpreter",
    "conformance",
    "demo",
    "cli",
]


def test_imports_point_one_way():
    root = Path(nndriver.__file__).parent
    for height, layer in enumerate(LAYERS):
        paths = [*(root / layer).rglob("*.py"), *root.glob(f"{layer}.py")]
        assert paths
        for path in paths:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("nndriver"):
                    package, used, *_ = [*node.module.split("."), node.names[0].name]
                    assert package == "nndriver", path
                    assert used in LAYERS[: height + 1], path
