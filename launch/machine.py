"""Measure this machine once, and describe it as a cluster."""

import hashlib
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import psutil
import threadpoolctl

from shardwright.costmodel.cluster import Cluster, Level
from shardwright.graph.ops.pointwise import exp
from shardwright.runtime import cgroups, cores
from shardwright.runtime.cache import cache_folder, cache_lock, processor
from shardwright.runtime.channels import PIECE_BYTES

_VERSION = 1
_USABLE_MEMORY = 0.85
_MOST_THREADS = 8
_MEETING_SECONDS = 40e-6  # a swap's own work, plus the usual wait for a peer that is a little behind
_CROWDED_MEETING = 5  # times as long, when the peer must first be given a core


class Rates(NamedTuple):
    """Of one core, while the others are as busy."""

    matrix_flops: float
    vector_flops: float
    bandwidth: float
    link_bandwidth: float
    call_seconds: float


def _best_seconds(prepare: Callable[[], Callable[[], object]], threads: int = 1) -> float:
    tasks, best = [prepare() for _ in range(threads)], float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(lambda task: task(), tasks))
            best = min(best, time.perf_counter() - start)
    return best


def _busy_threads() -> int:
    return min(max(1, int(cores.Allowance.own().alone)), _MOST_THREADS)


def _measure() -> Rates:
    threads, side, stream = _busy_threads(), 768, 1 << 23
    small, repeats = np.ones(1 << 13, np.float32), 1000

    def multiply() -> Callable[[], object]:
        a, b, out = np.ones((3, side, side), np.float32)
        return lambda: np.matmul(a, b, out=out)

    def add() -> Callable[[], object]:
        a, b = np.ones((2, stream), np.float32)
        return lambda: np.add(a, b, out=a)

    def relay() -> Callable[[], object]:
        source, target = np.ones((2, 4 * stream // PIECE_BYTES, PIECE_BYTES), np.uint8)
        slot = np.empty(PIECE_BYTES, np.uint8)

        def run() -> None:
            for sent, received in zip(source, target, strict=True):
                slot[:] = sent
                received[:] = slot

        return run

    def repeated(array: np.ndarray) -> Callable[[], Callable[[], object]]:
        out = np.empty_like(array)
        return lambda: lambda: [np.exp(array, out=out) for _ in range(repeats)]

    with threadpoolctl.threadpool_limits(1, "blas"):
        return Rates(
            2 * side**3 / _best_seconds(multiply, threads),
            2 * exp.flops_per_element * small.size * repeats / _best_seconds(repeated(small)),
            3 * 4 * stream / _best_seconds(add, threads),
            4 * stream / _best_seconds(relay, threads),
            2 * _best_seconds(repeated(small[:1])) / repeats,
        )


@cache
def machine_rates() -> Rates:
    identity = hashlib.sha256(f"{_VERSION} {processor()} {_busy_threads()}".encode()).hexdigest()[:16]
    file = cache_folder() / f"machine-{identity}.json"
    with cache_lock():
        with suppress(OSError, ValueError, TypeError):
            rates = Rates(**json.loads(file.read_text()))
            if min(rates) > 0:
                return rates
        rates = _measure()
        with suppress(OSError):
            file.write_text(json.dumps(rates._asdict()))
        return rates


def usable_memory(per_host: int) -> int:
    """The bytes that a plan may use on each of so many ranks of this host."""
    free = psutil.virtual_memory().available
    if (limit := cgroups.memory_limit()) is not None:
        free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free * _USABLE_MEMORY / per_host)


def _rank_cores(per_host: int) -> tuple[int, float]:
    """The threads of each of so many ranks that can run at once, and the share of a core that each of them gets."""
    share = cores.even_share(per_host)
    return min(cores.threads_for(share), max(1, int(share))), min(1.0, share)


def local_cluster(devices: int, per_host: int) -> Cluster:
    """So many ranks on machines like this one. BLAS uses spare cores; other kernels use one per rank."""
    rates = machine_rates()
    threads, share = _rank_cores(per_host)
    latency = _MEETING_SECONDS * (1 if share == 1 else _CROWDED_MEETING)
    return Cluster(
        f"local:{devices}",
        devices,
        usable_memory(per_host),
        rates.matrix_flops * threads * share,
        rates.vector_flops * share,
        rates.bandwidth * share,
        rates.call_seconds / share,
        (Level("host", devices, rates.link_bandwidth * share, latency),),
    )
