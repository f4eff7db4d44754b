"""What the cost model knows about the machines."""

from dataclasses import dataclass

from shardwright.program.target import Target


@dataclass(frozen=True)
class Cluster:
    """Equal devices, one per rank, joined by one kind of link. Rates are per device, for float32."""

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
    link_bandwidth: float
    link_latency: float
    target: Target = Target.CPU
    narrow_speedup: float = 1.0
    """How many times as fast products are in bfloat16 or float16."""
