"""Measure this machine once, and describe it as a cluster."""

import hashlib
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from threading import Barrier
from typing import NamedTuple

import numpy as np
import threadpoolctl

from shardwright.api.measuring import probe_programs
from shardwright.api.measuring.probe_programs import TimedProgram
from shardwright.common import memory
from shardwright.costmodel.cluster import Cluster, Level
from shardwright.graph.floats import FLOAT16
from shardwright.program.target import Target
from shardwright.runtime.cache import cache_folder, cache_lock, processor
from shardwright.runtime.comm.channels import PIECE_BYTES
from shardwright.runtime.cpu import bfloat16
from shardwright.runtime.cpu.arena import Arena, new_store
from shardwright.runtime.cpu.compiler import Compiler, CompilerError, shared_compiler
from shardwright.runtime.cpu.kernels import Kernels
from shardwright.runtime.cpu.numpy_backend import Task, bind_in_numpy, in_turn
from shardwright.runtime.job import cores
from shardwright.strategies.layout import Position

_VERSION, _ROUNDS = 4, 3
ATTENTION_EFFICIENCY = 0.7  # our kernels reach 0.6 to 0.8 on CPUs, with 128 to 256 keys
_KERNEL_START = 3  # a kernel takes as long to start as so many calls of NumPy
_USABLE_MEMORY = 0.85
_MOST_THREADS = 8
_STREAM_BYTES = 1 << 28  # over all threads: several times a usual last-level cache
_MEETING_SECONDS = 40e-6  # a swap's own work, plus the usual wait for a peer that is a little behind
_CROWDED_MEETING = 5  # times as long, when the peer must first be given a core


class Rates(NamedTuple):
    """Of one core, while the others are as busy."""

    matrix_flops: float
    vector_flops: float
    bandwidth: float
    link_bandwidth: float
    call_seconds: float


def _seconds(prepare: Callable[[], Callable[[], object]], threads: int = 1, runs: int = 3) -> float:
    """Of a usual run, in a thread's own processor time: other work on the machine must not spoil a kept figure."""
    together = Barrier(threads)

    def timed(task: Callable[[], object]) -> np.ndarray:
        together.wait()
        stamps = [(time.thread_time(), time.perf_counter())]
        for _ in range(runs):
            task()
            stamps.append((time.thread_time(), time.perf_counter()))
        return np.diff(stamps, axis=0)

    with ThreadPoolExecutor(threads) as pool:
        used, passed = np.concatenate(list(pool.map(timed, [prepare() for _ in range(threads)]))).T
    is_coarse = used.min() <= 0 or (used > 1.1 * passed).any()  # some sandboxes count only whole ticks
    return float(np.median(passed if is_coarse else used))


def _rate(probe: TimedProgram, compiler: Compiler | None, threads: int, runs: int, repeats: int = 1) -> float:
    def prepare() -> Task:
        program = probe.program(Position.of_rank((1,), 0), Target.CPU)
        arena = Arena(program, new_store(), object)
        for access in program.weights.values():
            probe_programs.fill(arena.array(access))
        bind = Kernels(compiler, arena, program.instructions).bind if compiler else partial(bind_in_numpy, arena)
        tasks = list(map(bind, program.instructions)) * repeats
        arenas.append(arena)
        return in_turn(tasks)

    arenas: list[Arena] = []  # kernels have only their addresses
    return probe.work * repeats / _seconds(prepare, threads, runs)


def _busy_threads() -> int:
    return min(max(1, int(cores.Allowance.own().alone)), _MOST_THREADS)


def _measure(compiler: Compiler | None) -> Rates:
    """The best of some rounds. On a shared host, a core's rates drop by a third for a second or so at a time."""
    *rates, call_seconds = zip(*(_one_round(compiler) for _ in range(_ROUNDS)), strict=True)
    return Rates._make([*map(max, rates), min(call_seconds)])


def _one_round(compiler: Compiler | None) -> Rates:
    threads, side, calls = _busy_threads(), 768, 1000
    stream = _STREAM_BYTES // (2 * 4 * threads)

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

    def call() -> Callable[[], object]:
        one = np.ones(1, np.float32)
        return in_turn([partial(np.abs, one, one)] * calls)

    with threadpoolctl.threadpool_limits(1, "blas"):
        bandwidth = 2 * 4 * stream / _seconds(add, threads)  # as in a program, what is changed in place counts once
        product = probe_programs.products(side, 1)
        seconds = product.work / _rate(product, compiler, threads, runs=10)
        return Rates(
            product.work / max(seconds - 3 * 4 * side**2 / bandwidth, seconds / 2),
            _rate(probe_programs.exponentials(1 << 16), compiler, threads, runs=5, repeats=32),
            bandwidth,
            4 * stream / _seconds(relay, threads),
            _KERNEL_START * _seconds(call) / calls,
        )


@cache
def machine_rates(compiled: bool = True) -> Rates:
    """With the compiled kernels, if they are wanted and there is a compiler."""
    if compiled:
        with suppress(CompilerError):
            return _kept_rates(shared_compiler())
    return _kept_rates(None)


def _kept_rates(compiler: Compiler | None) -> Rates:
    identity = f"{_VERSION} {processor()} {_busy_threads()} {compiler and compiler.identity.hex()}"
    file = cache_folder() / f"machine-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"

    with cache_lock("machine"):
        with suppress(OSError, ValueError, TypeError):
            rates = Rates(**json.loads(file.read_text()))
            if min(rates) > 0:
                return rates
        rates = _measure(compiler)
        with suppress(OSError):
            file.write_text(json.dumps(rates._asdict()))
        return rates


def usable_memory(per_host: int) -> int:
    """The bytes that a plan may use on each of so many ranks of this host."""
    return int(memory.free(per_host) * _USABLE_MEMORY)


def in_precision(cluster: Cluster, half: np.dtype | None) -> Cluster:
    """For ranks on machines like this one. A CPU's rate in bfloat16 is measured only for those who use it."""
    if half is not None and half != FLOAT16 and cluster.target.device is Target.CPU:
        with suppress(CompilerError):
            return replace(cluster, half_speedup=bfloat16.fastest(shared_compiler())[1])
    return cluster


def _rank_cores(per_host: int) -> tuple[int, float]:
    """The threads of each of so many ranks that can run at once, and the share of a core that each of them gets."""
    share = cores.even_share(per_host)
    return min(cores.threads_for(share), max(1, int(share))), min(1.0, share)


def local_cluster(devices: int, per_host: int, compiled: bool = True) -> Cluster:
    """So many ranks on machines like this one. Kernels use spare cores; of NumPy's, only matmuls do."""
    rates = machine_rates(compiled)
    threads, share = _rank_cores(per_host)
    for_loops = share * (threads if compiled else 1)
    latency = _MEETING_SECONDS * (1 if share == 1 else _CROWDED_MEETING)
    return Cluster(
        f"local:{devices}",
        devices,
        usable_memory(per_host),
        rates.matrix_flops * threads * share,
        rates.vector_flops * for_loops,
        rates.bandwidth * for_loops,
        rates.call_seconds / share,
        (Level("host", devices, rates.link_bandwidth * share, latency),),
        attention_efficiency=ATTENTION_EFFICIENCY,
    )
