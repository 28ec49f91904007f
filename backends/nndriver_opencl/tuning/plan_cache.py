"""Keeps plans on disk, each for as long as the tunings that it was made with stay the same."""

import copyreg
import io
import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nndriver.backend import weights
from nndriver.engine.capabilities import source_digest
from nndriver.graph import ir
from nndriver.graph.ir import Graph
from nndriver.model.types import Array
from nndriver_opencl.building.cache import Cache, digest
from nndriver_opencl.kernels.tiling.layouts import Product
from nndriver_opencl.planning.plan import Plan
from nndriver_opencl.targets.hardware import Hardware
from nndriver_opencl.tuning.file import Winner, nearest_tuned


class PlanCache:
    """An entry is a plan, with its matrix products and the tuning that each of them used."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def get(
        self,
        graph: Graph,
        hardware: Hardware,
        winners: Mapping[Product, Winner],
        make: Callable[[], tuple[Plan, list[Product]]],
    ) -> Plan:
        """The cached plan, or else the one that `make` returns along with its products."""
        if self._cache.folder is None:
            return make()[0]
        key = digest(_code_digest(), _description(graph, hardware))
        if entry := self._cache.get(key):
            end = 8 + int.from_bytes(entry[:8])
            products, used = json.loads(bytes(entry[8:end]))
            if used == _tunings_of([Product(*each) for each in products], winners):
                return Plan.from_bytes(entry[end:])
        plan, products = make()
        header = json.dumps([[*map(astuple, products)], _tunings_of(products, winners)]).encode()
        self._cache.put(key, b"".join((len(header).to_bytes(8), header, plan.to_bytes())))
        return plan


def _tunings_of(products: Sequence[Product], winners: Mapping[Product, Winner]) -> str:
    """All that the tuning file decides for them: each one's tiling, and whether it is borrowed."""
    lenders = [(shape, nearest_tuned(winners, shape)) for shape in products]
    return repr([lender and (winners[lender].tiling, lender == shape) for shape, lender in lenders])


@cache
def _code_digest() -> bytes:
    """Of all that turns a graph into a plan."""
    packages = (Path(__file__).parent, Path(ir.__file__), Path(weights.__file__))
    return source_digest(each.parent for each in packages)


def _description(graph: Graph, hardware: Hardware) -> bytes:
    """With digests in place of arrays. It is pickled only to be hashed, and is never loaded."""
    arrays: list[Array] = []

    def set_aside(array: Array) -> tuple[Any, ...]:
        arrays.append(array)
        return str, (f"{array.dtype.str} {array.shape}",)

    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: set_aside}
    pickler.dump((graph, hardware))
    return b"".join([file.getvalue(), *weights.content_digests(arrays)])
