"""Read a cluster file or a preset. docs/clusters.md gives the format."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

from msgspec.structs import astuple

from shardwright.common.bounded_files import MIB, read_bytes
from shardwright.common.errors import ShardwrightError
from shardwright.common.schemas import KeyPath
from shardwright.common.units import SIZE
from shardwright.costmodel.cluster import Cluster, Hosts, Level
from shardwright.costmodel.cluster_schema import (
    COUNT_REMEDY,
    MOST_DEVICES,
    ClusterTables,
    ClusterVersion,
    DeviceTable,
    LinksTable,
)
from shardwright.costmodel.toml_file import TomlFile
from shardwright.program.target import Target

VERSION = 1
KINDS = {Target.CUDA: "gpu", Target.CPU: "cpu", Target.CPU_HOSTS: "cpu"}

_PRESETS = resources.files(__package__) / "presets"
_MOST_BYTES = MIB


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _PRESETS.iterdir() if file.name.endswith(".toml"))


def read_preset(name: str, devices: int | None = None) -> Cluster:
    return parse_cluster((_PRESETS / f"{name}.toml").read_bytes(), name, devices)


def read_cluster(file: Path, devices: int | None = None) -> Cluster:
    content = read_bytes(file, "cluster file", _MOST_BYTES, "Check the path, or run `shardwright calibrate`.")
    return parse_cluster(content, str(file), devices)


def parse_cluster(content: bytes, file: str, devices: int | None = None) -> Cluster:
    """A number of `devices` takes the place of the file's own."""
    if devices and devices > MOST_DEVICES:
        raise ShardwrightError(f"the cluster {file}:{devices} has more than {MOST_DEVICES:,} devices. Name fewer.")
    toml = TomlFile(content, file)
    if toml.read(ClusterVersion).version > VERSION:
        raise toml.error(("version",), f"This Shardwright reads up to version {VERSION}. Please upgrade it.")
    tables = toml.read(ClusterTables)
    if not (count := devices or tables.devices):
        raise toml.error(("devices",), COUNT_REMEDY)
    cluster = _one_device(toml, tables.device, f"{file}:{count}")
    levels = tuple(_levels(toml, tables.links, count)) or (Level("device", 1, cluster.bandwidth, cluster.call_seconds),)
    kernels, least, most = astuple(tables.accuracy)
    if (least is None) != (most is None) or (least or 0) > (most or 0):
        raise toml.error(("accuracy", "most"), "Give both `least` and `most`, the smaller first, or neither.")
    spans_hosts = cluster.target is Target.CPU and count > 1 and (len(levels) > 1 or levels[0].name == "network")
    return replace(
        cluster,
        devices=count,
        levels=levels,
        target=Target.CPU_HOSTS if spans_hosts else cluster.target,
        hosts=tuple(_hosts(toml, tables, count)),
        kernels=kernels,
        errors=(least, most) if least else (),
    )


def _one_device(toml: TomlFile, device: DeviceTable, name: str) -> Cluster:
    is_gpu, peak, efficiency = device.kind.strip().lower() == KINDS[Target.CUDA], device.peak, device.efficiency
    if is_gpu and device.multiprocessors is None:
        raise toml.error(("device", "multiprocessors"), COUNT_REMEDY)
    half = min(filter(None, (peak.bfloat16, peak.float16)), default=peak.float32)
    return Cluster(
        name,
        1,
        _usable_memory(toml, ("device", "memory"), device.memory * efficiency.usable_memory),
        peak.float32 * efficiency.matrix * efficiency.sustained,
        (peak.pointwise or peak.float32 / 2) * efficiency.matrix,
        device.memory_bandwidth * efficiency.memory,
        float(device.kernel_start),
        (),
        target=Target.CUDA if is_gpu else Target.CPU,
        half_speedup=half / peak.float32,
        matrix_efficiency=efficiency.matrix * efficiency.sustained,
        attention_efficiency=efficiency.attention * efficiency.sustained_attention,
        processors=device.multiprocessors or 1,
        tile_overhead=efficiency.tile_overhead,
        attention_overhead=efficiency.attention_overhead,
        expert_overhead=efficiency.expert_overhead,
        expert_efficiency=efficiency.experts * efficiency.sustained_experts,
        float8_speedup=(peak.float8 or 0) * efficiency.float8 * efficiency.sustained_float8 / peak.float32,
        host_wait=float(device.host_wait) * is_gpu,
        host_bandwidth=float(device.host_bandwidth),
        host_memory=int(device.host_memory or 0) * is_gpu,
    )


def _usable_memory(toml: TomlFile, path: KeyPath, size: float) -> int:
    if size < 1:
        raise toml.error(path, f"That leaves a plan less than a byte. Write it as in {SIZE.example}.")
    return int(size)


def _levels(toml: TomlFile, links: Sequence[LinksTable], count: int) -> Iterator[Level]:
    """Those that so many devices use. All are checked."""
    if not links and count > 1:
        raise toml.error(("links",), f"Add a [[links]] table with the latency and bandwidth that join {count} devices.")
    inner = 1
    for index, link in enumerate(links):
        is_last, size, key = index == len(links) - 1, link.devices or count, ("links", index, "devices")
        if not is_last and not link.devices:
            raise toml.error(key, "Say how many devices these links join. Only the last level may leave it out.")
        if link.devices and index and (size <= inner or (size % inner and not is_last)):
            raise toml.error(
                key, f"Levels nest, innermost first: give a larger multiple of {inner}, the level before it."
            )
        if is_last and size < count:
            raise toml.error(key, f"The last level must join all {count} devices. Leave this key out, or add a level.")
        if link.devices and link.shared_by > size:
            raise toml.error(("links", index, "shared_by"), f"These links join only {size} devices. Give at most that.")
        fewest = -(-count // size)
        joined = count // fewest if link.filled_evenly and count % (fewest * inner) == 0 else min(size, count)
        bandwidth = link.bandwidth * link.efficiency / min(link.shared_by, count)
        level = Level(
            link.name.strip() or f"level {index + 1}", joined, bandwidth, float(link.latency), link.all_to_all
        )
        if inner < level.size or (count == 1 and index == 0):
            yield level
        inner = size


def _hosts(toml: TomlFile, tables: ClusterTables, count: int) -> Iterator[Hosts]:
    """Those among the first `count` devices."""
    first, device = 0, tables.device
    for index, hosts in enumerate(tables.hosts):
        size = (hosts.memory or device.memory) * device.efficiency.usable_memory
        memory, end = _usable_memory(toml, ("hosts", index, "memory"), size), first + hosts.devices
        if tables.devices and end > tables.devices:
            raise toml.error(
                ("hosts", index, "devices"),
                f"That makes {end} in a cluster of {tables.devices}. Lower it, or raise `devices` at the top.",
            )
        if first < count:
            yield Hosts(min(end, count) - first, hosts.speed, memory)
        first = end
