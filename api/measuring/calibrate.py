"""Measure the running job's hosts and links, and write them down as a cluster file."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median

from shardwright.api import devices
from shardwright.api.measuring import machine
from shardwright.api.measuring.probes import Prober, Rate
from shardwright.api.placement import UNLIKE_HOSTS, Placement
from shardwright.api.request import Request
from shardwright.common.errors import ShardwrightError, warn
from shardwright.costmodel.cluster import Cluster, Hosts, Level
from shardwright.costmodel.cluster_text import cluster_text
from shardwright.graph.floats import as_dtype
from shardwright.program.target import Target
from shardwright.runtime.job.world import World

_ALIKE = 0.15  # hosts that differ by less than this share, or by less than twice the noise, count as the same
_NOISY = 0.25
_GPU_ATTENTION = 0.6


def calibrate(job: World, file: Path, device: str, overwrite: bool, report: Callable[[str], None]) -> str:
    """Every rank must call this. Rank 0 writes the file, and all get its text."""
    Request(device=device)
    job.from_first("calibrate", lambda: _check_place(file, overwrite))
    placement = Placement.of(job, "calibrate")
    gpus = devices.find_gpus(device, job)
    cluster = _measure(job, gpus, device != "numpy", placement, report)
    heading = (
        f"Measured by `shardwright calibrate` on {job.size} rank{'s' * (job.size > 1)} of {placement.host_count} "
        f"host{'s' * (placement.host_count > 1)}{f' ({gpus.device.gpu.name})' if gpus else ''}, all busy at once.\n"
        "Figures are per rank, and hold for as many ranks on each host. Attention's efficiency is not measured."
    )
    text = cluster_text(cluster, heading, extends=placement.host_count > 1)
    return job.from_first("calibrate", lambda: _write(file, text, overwrite))


def _check_place(file: Path, overwrite: bool) -> None:
    if os.path.isdir(file):
        raise ShardwrightError(f"{file} is a folder. Name a file with -o, such as {file / 'cluster.toml'}.")
    if os.path.lexists(file) and not overwrite:
        raise ShardwrightError(f"{file} exists already. Pass --force to replace it, or name another file with -o.")
    if not os.access(file if os.path.exists(file) else file.parent, os.W_OK):
        raise ShardwrightError(f"cannot write {file}. Name a file in a folder that exists and is writable, with -o.")


def _write(file: Path, text: str, overwrite: bool) -> str:
    try:
        with file.open("w" if overwrite else "x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise ShardwrightError(f"cannot write {file}: {error.strerror}. Save this elsewhere:\n\n{text}") from None
    return text


def _measure(
    job: World, gpus: devices.Gpus | None, compiled: bool, placement: Placement, report: Callable[[str], None]
) -> Cluster:
    memory = _memory_by_host(job, gpus, placement)
    prober = Prober(job, gpus, compiled, placement, min(memory.values()))
    report("Timing products, loops and memory...")
    plain = narrow = prober.products("float32")
    if gpus:
        narrow = prober.products("float16")  # as fast as bfloat16, which older GPUs lack
    if narrow.noise > _NOISY:
        warn(f"repeated timings differ by {narrow.noise:.0%}. Calibrate again when nothing else runs on these hosts.")
    usual, hosts = group_hosts(placement, narrow, memory)

    def typical(rate: Rate) -> float:
        return median(rate.by_host[host] for host in usual)

    cluster = Cluster(
        "calibrated",
        job.size,
        min(memory[host] for host in usual),
        typical(plain),
        typical(prober.pointwise()),
        typical(prober.memory_bandwidth()),
        1 / typical(prober.kernel_starts()),
        _levels(prober, placement, report),
        attention_efficiency=machine.ATTENTION_EFFICIENCY,
        hosts=hosts,
    )
    if gpus is None:
        return machine.in_precision(cluster, as_dtype("bfloat16")) if compiled else cluster
    nominal = gpus.cluster
    peak = nominal.matrix_flops * nominal.half_speedup / nominal.matrix_efficiency
    return replace(
        cluster,
        target=Target.CUDA,
        half_speedup=typical(narrow) / typical(plain),
        matrix_efficiency=min(1.0, typical(narrow) / peak),
        attention_efficiency=_GPU_ATTENTION,
        processors=nominal.processors,
        host_memory=nominal.host_memory,
    )


def _memory_by_host(job: World, gpus: devices.Gpus | None, placement: Placement) -> dict[int, int]:
    """The least that a plan may use on any of a host's ranks."""
    job.agree("calibrate")
    if gpus:
        found = job.gather((gpus.device.gpu.identity, gpus.device.free_memory()))
        sharing = Counter(identity for identity, _ in found)
        by_rank = [devices.usable_memory(free // sharing[identity]) for identity, free in found]
    else:
        by_rank = job.gather(machine.usable_memory(job.ranks_on_host))
    least: dict[int, int] = {}
    for host, memory in zip(placement.hosts, by_rank, strict=True):
        least[host] = min(memory, least.get(host, memory))
    return least


def _levels(prober: Prober, placement: Placement, report: Callable[[str], None]) -> tuple[Level, ...]:
    ranks = len(placement.hosts)
    if ranks == 1:
        return ()
    report("Timing links...")
    if placement.host_count == 1:
        return (Level("host", ranks, *prober.link((1, ranks), 1)),)
    width = math.gcd(placement.together, ranks)
    if width == 1:
        if placement.most_on_host > 1:
            warn(f"the file gets a single level of links, measured over all ranks, because {UNLIKE_HOSTS}")
        return (Level("network", ranks, *prober.link((1, ranks), 1)),)
    mesh = (1, ranks // width, width)
    return Level("host", placement.together, *prober.link(mesh, 2)), Level("network", ranks, *prober.link(mesh, 1))


def group_hosts(placement: Placement, speed: Rate, memory: Mapping[int, int]) -> tuple[list[int], tuple[Hosts, ...]]:
    """The hosts of the kind that has the most ranks; and, unless that is all, every stretch of ranks against those."""
    speeds = _levelled(speed.by_host, max(_ALIKE, 2 * speed.noise), median)
    memories = _levelled(memory, _ALIKE, min)
    kinds = [(speeds[host], int(memories[host])) for host in placement.hosts]
    usual = Counter(kinds).most_common(1)[0][0]
    stretches = [Hosts(len(list(ranks)), own / usual[0], size) for (own, size), ranks in itertools.groupby(kinds)]
    alike = sorted({host for host, kind in zip(placement.hosts, kinds, strict=True) if kind == usual})
    return alike, tuple(stretches) if len(stretches) > 1 else ()


def _levelled(figures: Mapping[int, float], alike: float, common: Callable[[list[float]], float]) -> dict[int, float]:
    """Figures that are within a share of the least of them get one value."""
    levelled: dict[int, float] = {}
    left = sorted(figures, key=figures.__getitem__)
    while left:
        near = [host for host in left if figures[host] <= figures[left[0]] * (1 + alike)]
        levelled |= dict.fromkeys(near, common([figures[host] for host in near]))
        left = left[len(near) :]
    return levelled
