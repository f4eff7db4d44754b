"""From a `cluster` argument to the figures that a plan is priced with."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardwright.api import devices
from shardwright.api.measuring.machine import local_cluster
from shardwright.api.placement import Placement
from shardwright.common.errors import ShardwrightError, suggest, warn
from shardwright.costmodel.cluster import Cluster, Level
from shardwright.costmodel.cluster_file import KINDS, preset_names, read_cluster, read_preset
from shardwright.program.target import Target

Spec = str | os.PathLike[str]

_LOCAL = "local"
_FORMS = 'Use a preset and a count such as "h100:64", a TOML file, or "local:N" for N ranks on this machine.'
_NETWORK_LATENCY = 50e-6
_NETWORK_BANDWIDTH = {Target.CPU: 10e9 / 8, Target.CUDA: 100e9 / 8}  # of one host: nominal figures


class _Parsed(NamedTuple):
    source: str | Path
    """A file, a preset's name, or "local"."""
    counts: list[int]


def _parse(spec: object) -> _Parsed:
    if isinstance(spec, os.PathLike):
        return _Parsed(Path(spec).expanduser(), [])
    if not isinstance(spec, str) or not spec.strip():
        raise ShardwrightError(f"cluster is {spec!r}. {_FORMS}")
    name, colon, tail = spec.strip().rpartition(":")
    if not colon or re.search(r"[/\\]|\.toml$", tail, re.I):  # the colon belongs to a path
        name, counts = spec.strip(), []
    elif re.fullmatch(r"\s*0*[1-9]\d{0,8}\s*(,\s*[1-9]\d{0,8}\s*)*", tail):
        name, counts = name.strip(), [int(count) for count in tail.split(",")]
    else:
        raise ShardwrightError(
            f'the cluster {spec!r} has {tail!r} for its number of devices. Give a whole number from 1 up: "{name}:8".'
        )
    known = [*preset_names(), _LOCAL]
    if name.lower() == _LOCAL and not counts:
        raise ShardwrightError(f'the cluster {spec!r} has no number of ranks. Use "local:N", such as "local:4".')
    if name.lower() in known:
        return _Parsed(name.lower(), counts)
    if re.search(r"[/\\]|\.toml$", name, re.I) or os.path.isfile(name):
        return _Parsed(Path(os.path.expanduser(name)), counts)
    raise ShardwrightError(f"the cluster {spec!r} is not known. {suggest(name.lower(), known)} {_FORMS}")


def _one(spec: Spec) -> tuple[str | Path, int | None]:
    source, counts = _parse(spec)
    if len(counts) > 1:
        raise ShardwrightError(
            f'the cluster {spec!r} is a list, which only `shardwright plan` takes. Name one: "{source}:{counts[0]}".'
        )
    return source, counts[0] if counts else None


def _described(spec: Spec) -> Cluster | None:
    """None for this machine, whose figures are measured."""
    source, count = _one(spec)
    if isinstance(source, Path):
        return read_cluster(source, count)
    return None if source == _LOCAL else read_preset(source, count)


def expand(spec: Spec) -> list[str]:
    """One spec for each entry of a list such as "h100:64,128,256" or "a100:8,h100:4"."""
    parts = re.split(r",(?=\s*[^\d\s,])", spec) if isinstance(spec, str) else []
    if parts[1:] and not any(map(os.path.exists, (spec, os.fspath(spec).rpartition(":")[0]))):
        return [x for part in parts for x in expand(part.strip())]
    counts = _parse(spec).counts
    if len(counts) < 2:
        return [os.fspath(spec)]
    return [f"{os.fspath(spec).rpartition(':')[0].strip()}:{count}" for count in counts]


def with_count(spec: str, count: int) -> str:
    return f"{_parse(spec).source}:{count}"


def ranks_of(spec: Spec) -> int:
    """It measures nothing."""
    return _one(spec)[1] or resolve(spec).devices


def resolve(spec: Spec, device: str = "auto") -> Cluster:
    """With `device="cuda"`, "local:N" has GPUs like this machine's. A file or a preset must agree with `device`."""
    cluster = _described(spec)
    if cluster is None:
        ranks = ranks_of(spec)
        return devices.gpus_like_these(ranks) if device == "cuda" else local_cluster(ranks, ranks, device != "numpy")
    if device != "auto" and (device == "cuda") != (cluster.target is Target.CUDA):
        raise ShardwrightError(
            f"device is {device!r}, but the cluster {cluster.name} has {_plural(cluster.target)}. Leave device out."
        )
    return cluster


def _plural(target: Target) -> str:
    return f"{KINDS[target].upper()}s"


def check_ranks(spec: Spec | None, ranks: int) -> None:
    if spec is not None and (wanted := ranks_of(spec)) != ranks:
        raise ShardwrightError(
            f"the cluster {os.fspath(spec)!r} has {wanted} devices, but the job has {ranks} ranks. Start it with "
            f'`-n {wanted}`, write "{_one(spec)[0]}:{ranks}", or leave cluster out.'
        )


def of_job(spec: Spec | None, gpus: devices.Gpus | None, placement: Placement, compiled: bool = True) -> Cluster:
    """The figures for a running job: those that `spec` describes, or else this host's and a nominal network's."""
    target = Target.CUDA if gpus else Target.CPU_HOSTS if placement.host_count > 1 else Target.CPU
    cluster = None if spec is None else _described(spec)
    if cluster is None:
        own = gpus.cluster if gpus else local_cluster(len(placement.hosts), placement.most_on_host, compiled)
        return own if placement.host_count == 1 else replace(_with_network(own, placement), target=target)
    if cluster.target.device is not target.device:
        remedy = 'Pass device="cpu"' if gpus else "Run it where every rank has a GPU"
        raise ShardwrightError(
            f"the cluster {cluster.name} has {_plural(cluster.target)}, but this job runs on {_plural(target)}. "
            f"{remedy}, or leave cluster out. `shardwright plan` plans for any cluster."
        )
    if placement.host_count > 1 and len(cluster.levels) > 1 and (fault := placement.fault):
        warn(f"the links of {cluster.name} join consecutive ranks, so the plan may be slow: {fault}")
    return replace(cluster, target=target, host_memory=cluster.host_memory or (gpus.cluster.host_memory if gpus else 0))


def _with_network(own: Cluster, placement: Placement) -> Cluster:
    warn(
        "traffic between hosts is priced at a nominal figure, so the plan may be slow. Run `shardwright calibrate` on "
        "these hosts, and pass its file as the cluster."
    )
    if fault := placement.fault:
        warn(f"all traffic is priced as if it crossed the network: {fault}")
    host = own.levels[0]._replace(name="host", size=placement.together)
    bandwidth = min(host.bandwidth, _NETWORK_BANDWIDTH[own.target] / placement.most_on_host)
    network = Level("network", own.devices, bandwidth, host.latency + _NETWORK_LATENCY)
    return replace(own, levels=(host, network) if host.size > 1 else (network,))
