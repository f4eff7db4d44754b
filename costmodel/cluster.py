"""What the cost model knows about the machines."""

from dataclasses import dataclass
from typing import NamedTuple

from shardwright.program.target import Target


class Level(NamedTuple):
    """The links that join consecutive ranks into groups of `size`. The last level joins all ranks."""

    name: str
    size: int
    bandwidth: float
    """The bytes per second that one device receives, while all the others do."""
    latency: float
    all_to_all: float = 1.0
    """The share of that which an all-to-all reaches."""


class Hosts(NamedTuple):
    """So many consecutive ranks, whose devices differ from the cluster's."""

    devices: int
    speed: float
    """As a multiple of the cluster's rates."""
    memory: int


@dataclass(frozen=True)
class Cluster:
    """One device per rank. Rates are those that a device sustains, in float32."""

    name: str
    devices: int
    memory: int
    """The bytes that a rank may use unless the user sets a limit."""
    matrix_flops: float
    vector_flops: float
    bandwidth: float
    """Bytes per second to and from memory."""
    call_seconds: float
    """To start one kernel."""
    levels: tuple[Level, ...]
    """Innermost first. Each one's size divides the next one's, but for the last."""
    target: Target = Target.CPU
    half_speedup: float = 1.0
    """How many times as fast matmuls are in bfloat16 or float16."""
    matrix_efficiency: float = 1.0
    """`matrix_flops` as a share of the device's peak, against which utilisation is reported."""
    attention_efficiency: float = 1.0
    """The rate of the attention kernels, as a share of that of large matmuls."""
    processors: int = 1
    """A GPU's multiprocessors, all of which a matmul must fill."""
    tile_overhead: float = 256.0
    """Filling a tile's pipeline and writing it out take a GPU as long as this much of the summed dimension."""
    attention_overhead: float = 0.0
    """The same of attention, in keys for each query."""
    expert_overhead: float = 0.0
    """What a tile of an expert's matmul adds to `tile_overhead`."""
    expert_efficiency: float = 1.0
    """The rate of the experts' matmuls, as a share of that of plain ones of their shapes."""
    host_wait: float = 30e-6
    """The seconds that a GPU idles when its host must read a result before it can go on."""
    float8_speedup: float = 0.0
    """As `half_speedup`, or 0 if the device has no 8-bit floats."""
    in_float8: bool = False
    """Whether half-precision matmuls of matrices are to be priced so."""
    host_bandwidth: float = 12e9
    host_memory: int = 0
    """These two are one GPU's share of its host's. Without such memory, nothing is offloaded."""
    kernels: str = ""
    """Whose kernels the rates are of, if they are not Shardwright's own."""
    errors: tuple[float, ...] = ()
    """The least and the most that real steps have taken, as multiples of their predictions, if that is known."""
    hosts: tuple[Hosts, ...] = ()
    """From rank 0 on, if the devices are not all alike. Ranks beyond them have the cluster's own figures."""

    def weakest(self, start: int, stop: int) -> tuple[float, int]:
        """The least speed and the least memory among some ranks."""
        found, first = [], 0
        for hosts in (*self.hosts, Hosts(self.devices, 1.0, self.memory)):
            if first < stop and start < first + hosts.devices:
                found.append(hosts)
            first += hosts.devices
        return min(x.speed for x in found), min(x.memory for x in found)
