"""The tables and keys of a cluster file, with their defaults. `docs/clusters.md` says what they mean."""

from typing import Annotated

from msgspec import Meta, Struct, field

from shardwright.common.units import BANDWIDTH, RATE, SIZE, TIME
from shardwright.costmodel.toml_file import WithUnit

MOST_DEVICES = 1 << 20
COUNT_REMEDY = f"Give a whole number from 1 up to {MOST_DEVICES:,}, without quotes."

_RATIO_REMEDY = "Give a number of at least 0.000001 and at most {}, such as 0.8, without quotes."
_Count = Annotated[int, Meta(ge=1, le=MOST_DEVICES, description=COUNT_REMEDY)]
_Length = Annotated[float, Meta(ge=0, le=1e6, description="Give a number from 0 up, such as 256, without quotes.")]
_Ratio = Annotated[float, Meta(ge=1e-6, le=1000, description=_RATIO_REMEDY.format(1000))]
_Share = Annotated[float, Meta(ge=1e-6, le=1, description=_RATIO_REMEDY.format(1))]


class _Size(WithUnit):
    quantity = SIZE


class _Bandwidth(WithUnit):
    quantity = BANDWIDTH


class _Flops(WithUnit):
    quantity = RATE


class _Time(WithUnit):
    quantity = TIME


class PeakTable(Struct, forbid_unknown_fields=True):
    float32: _Flops
    bfloat16: _Flops | None = None
    float16: _Flops | None = None
    float8: _Flops | None = None
    pointwise: _Flops | None = None


class EfficiencyTable(Struct, forbid_unknown_fields=True):
    matrix: _Share = 0.7
    attention: _Share = 0.6
    experts: _Share = 1.0
    float8: _Share = 1.0
    sustained: _Ratio = 1.0
    sustained_attention: _Ratio = 1.0
    sustained_experts: _Ratio = 1.0
    sustained_float8: _Ratio = 1.0
    tile_overhead: _Length = 256.0
    attention_overhead: _Length = 0.0
    expert_overhead: _Length = 0.0
    memory: _Share = 0.8
    usable_memory: _Share = 0.9


class DeviceTable(Struct, forbid_unknown_fields=True):
    kind: Annotated[str, Meta(pattern=r"(?i)^\s*[cg]pu\s*\Z", description='Write "gpu" or "cpu".')]
    memory: _Size
    memory_bandwidth: _Bandwidth
    peak: PeakTable
    multiprocessors: _Count | None = None
    kernel_start: _Time = _Time(3e-6)
    host_wait: _Time = _Time(30e-6)
    host_memory: _Size | None = None
    host_bandwidth: _Bandwidth = _Bandwidth(12e9)
    efficiency: EfficiencyTable = field(default_factory=EfficiencyTable)


class LinksTable(Struct, forbid_unknown_fields=True):
    latency: _Time
    bandwidth: _Bandwidth
    name: Annotated[str, Meta(pattern=r"\S", description="Give a name in quotes.")] = ""
    devices: _Count | None = None
    shared_by: _Count = 1
    efficiency: _Share = 1.0
    all_to_all: _Share = 1.0
    filled_evenly: Annotated[bool, Meta(description="Write true or false, without quotes.")] = False


class HostsTable(Struct, forbid_unknown_fields=True):
    devices: _Count
    speed: _Ratio = 1.0
    memory: _Size | None = None


class AccuracyTable(Struct, forbid_unknown_fields=True):
    kernels: Annotated[str, Meta(max_length=200, description="Give up to 200 characters in quotes.")] = ""
    least: _Ratio | None = None
    most: _Ratio | None = None


class ClusterVersion(Struct):
    """It is read first, because a later version may have keys that this one does not know."""

    version: _Count = 1


class ClusterTables(ClusterVersion, forbid_unknown_fields=True, kw_only=True):
    devices: _Count | None = None
    device: DeviceTable
    links: list[LinksTable] = []
    hosts: list[HostsTable] = []
    accuracy: AccuracyTable = field(default_factory=AccuracyTable)
