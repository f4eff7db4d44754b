"""Write a cluster in the format that `cluster_file.py` reads."""

import json

from shardwright.common.units import BANDWIDTH, RATE, SIZE, TIME
from shardwright.costmodel.cluster import Cluster
from shardwright.costmodel.cluster_file import KINDS, VERSION


def _table(heading: str, **entries: object) -> str:
    lines = [f"{key} = {json.dumps(value)}" for key, value in entries.items() if value is not None]
    return "\n".join([heading, *lines])


def _rounded(ratio: float) -> float:
    return float(f"{ratio:.4g}")


def cluster_text(cluster: Cluster, comment: str, extends: bool = True) -> str:
    """If it `extends`, the last level's links are said to join any number of devices."""
    efficiency = _rounded(cluster.matrix_efficiency)
    float32 = cluster.matrix_flops / efficiency
    half = None if cluster.half_speedup == 1 else RATE.text(float32 * cluster.half_speedup)
    tables = [
        _table("".join(f"# {line}\n" for line in comment.splitlines()), version=VERSION, devices=cluster.devices),
        _table(
            "[device]",
            kind=KINDS[cluster.target],
            memory=SIZE.text(cluster.memory),
            memory_bandwidth=BANDWIDTH.text(cluster.bandwidth),
            multiprocessors=cluster.processors,
            kernel_start=TIME.text(cluster.call_seconds),
            host_memory=SIZE.text(cluster.host_memory) if cluster.host_memory else None,
        ),
        _table(
            "[device.peak]",
            float32=RATE.text(float32),
            bfloat16=half,
            float16=half,
            pointwise=RATE.text(cluster.vector_flops / efficiency),
        ),
        _table(
            "[device.efficiency]",
            matrix=efficiency,
            attention=_rounded(cluster.attention_efficiency),
            memory=1.0,
            usable_memory=1.0,
        ),
    ]
    tables += [
        _table(
            "[[links]]",
            name=level.name,
            devices=None if extends and level is cluster.levels[-1] else level.size,
            latency=TIME.text(level.latency),
            bandwidth=BANDWIDTH.text(level.bandwidth),
        )
        for level in cluster.levels
    ]
    tables += [
        _table("[[hosts]]", devices=hosts.devices, speed=_rounded(hosts.speed), memory=SIZE.text(hosts.memory))
        for hosts in cluster.hosts
    ]
    return "\n\n".join(tables) + "\n"
