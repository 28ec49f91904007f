"""python -m tests.soak: mixed requests from many processes, to a service that it starts.

gRPC does not survive a fork, so this process imports it and never uses it.
"""

import multiprocessing
import sys
import time
import traceback
from collections import defaultdict
from importlib import import_module
from typing import Annotated

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from nndriver.client.transports.slots import TRIM_SECONDS
from tests.soak.client import KINDS, PATIENCE, Client
from tests.soak.growth import DESCRIPTORS, Trend, footprint
from tests.soak.service import started

_SAMPLE_SECONDS = 0.1
_WARM_UP_SHARE = 4  # Such a fraction more goes first, to meet the rarer batches and overlaps.
_LEAST_JUDGED = 50_000  # With fewer requests, pools and caches are still filling after a quarter.
_REST_SECONDS = 3 * TRIM_SECONDS + 1
"""Descriptors are counted after such a pause, since under load they follow the calls in flight."""
_FORK = multiprocessing.get_context("fork")


class Load:
    """Clients that draw from `kinds` until `requests` are done among them."""

    def __init__(self, address, clients, kinds, requests, seed):
        self._address, self._kinds, self._requests = address, kinds, requests
        self._counts, self._failures = _FORK.Array("q", len(kinds)), _FORK.Value("q")
        self._together = _FORK.Barrier(clients + 1)
        self.processes = [
            _FORK.Process(target=self._work, args=([seed, each],), daemon=True)
            for each in range(clients)
        ]

    @property
    def counts(self):
        return dict(zip(self._kinds, self._counts[:], strict=True))

    @property
    def failures(self):
        return self._failures.value + sum(each.exitcode != 0 for each in self.processes)

    def progress(self):
        """Starts them, and gives the quarter and whether all rest at its end, again and again."""
        for each in self.processes:
            each.start()
        for quarter in range(4):
            self._together.wait(PATIENCE)
            last, moved = 0, time.monotonic()
            while (done := sum(self._counts[:])) < self._goal(quarter):
                if done > last:
                    last, moved = done, time.monotonic()
                elif time.monotonic() > moved + PATIENCE:
                    sys.exit(f"no answer for {PATIENCE} s, after {done} requests")
                yield quarter, False
                time.sleep(_SAMPLE_SECONDS)
            self._together.wait(PATIENCE)
            yield quarter, True
        self._together.wait(PATIENCE)
        for each in self.processes:
            each.join(PATIENCE)

    def _goal(self, quarter):
        return self._requests * (quarter + 1) // 4

    def _work(self, seed):
        client, weights = Client(self._address, seed), np.array([KINDS[x] for x in self._kinds])
        for quarter in range(4):
            self._together.wait()
            while sum(self._counts[:]) < self._goal(quarter):
                self._do(client, client.random.choice(len(weights), p=weights / weights.sum()))
            self._together.wait()
        self._together.wait()  # So that the last sample finds every process.

    def _do(self, client, index):
        count = 1
        try:
            count = getattr(client, self._kinds[index])()
        except Exception:
            with self._failures.get_lock():
                self._failures.value += 1
                if self._failures.value <= 5:
                    traceback.print_exc()
        with self._counts.get_lock():
            self._counts[index] += count


def main(
    requests: int = 100_000,
    clients: int = 16,
    compute: Annotated[str, typer.Option(help="As for nndriver serve.")] = "",
    without: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(KINDS)}.")] = None,
    seed: int = 0,
):
    kinds = [each for each in KINDS if each not in (without or ())]
    if "tritonclient" in kinds:
        import_module("tritonclient.grpc")
    with started(compute) as service:
        address = service.address
        warm_up = Load(address, clients, kinds, requests // _WARM_UP_SHARE, 2 * seed)
        for _ in warm_up.progress():
            pass
        groups = {"supervisor": [service.process.pid], "worker": service.workers()}
        before = service.descriptors_at_rest()

        load, samples = Load(address, clients, kinds, requests, 2 * seed + 1), defaultdict(list)
        start = time.monotonic()
        for quarter, is_resting in load.progress():
            groups["clients"] = [each.pid for each in load.processes]
            if is_resting and requests >= _LEAST_JUDGED:
                time.sleep(_REST_SECONDS)
            for name, members in groups.items():
                for measure, amount in footprint(members).items():
                    if is_resting or measure != DESCRIPTORS:
                        samples[name, measure].append((quarter, amount))
        seconds = time.monotonic() - start

        after = service.descriptors_at_rest()
        restarts = service.metric("nndriver_worker_restarts_total")
        rows, batches = (service.metric(f"nndriver_batch_size_{x}") for x in ("sum", "count"))

    failures = warm_up.failures + load.failures
    verdicts = [failures == 0, restarts == 0, after <= before, service.process.returncode == 0]
    table = Table("", "", "quarter 1", "2", "3", "4", "", box=box.SIMPLE)
    for (name, measure), series in samples.items():
        trend, verdict = Trend.of(measure, series), ""
        if requests >= _LEAST_JUDGED:
            verdicts.append(trend.is_flat(clients))
            verdict = "flat" if verdicts[-1] else "GROWS"
        table.add_row(name, measure, *(f"{round(each, 1):g}" for each in trend.quarters), verdict)
    Console().print(table)
    print(*(f"{count:7} {kind}" for kind, count in load.counts.items()), sep="\n")
    print(f"{sum(load.counts.values()):7} requests from {clients} clients in {seconds:.0f} s")
    print(f"{failures} wrong or failed, {restarts:.0f} worker restarts")
    print(f"{rows:.0f} runs in {batches:.0f} batches")
    print(f"the service's descriptors with no client: {before} before, {after} after")
    print("passed" if all(verdicts) else "FAILED")
    raise typer.Exit(not all(verdicts))


if __name__ == "__main__":
    typer.run(main)
