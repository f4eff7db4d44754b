"""Decide where steps run, and describe the job's GPUs to the cost model."""

from typing import NamedTuple

from shardwright.common import memory
from shardwright.common.errors import ShardwrightError, warn
from shardwright.costmodel.cluster import Cluster, Level
from shardwright.graph.ops.attention import attention
from shardwright.program.substitutes import has_attention_kernel
from shardwright.program.target import Target
from shardwright.runtime.cuda.device import Device, Gpu, device_for
from shardwright.runtime.cuda.library import NoGpu
from shardwright.runtime.cuda.selftest.traffic import transport_for
from shardwright.runtime.cuda.transports import Transport, TransportKind
from shardwright.runtime.cuda.vendor import float8
from shardwright.runtime.job.world import World
from shardwright.strategies.shardable import ShardableGraph

_USABLE_MEMORY = 0.9
_RESERVED_BYTES = 512 << 20  # for workspaces, kernels, the graph and NCCL's buffers, which no plan counts
_PINNED_SHARE = 0.7  # of a host's free memory, for offloaded state
_SUSTAINED = 0.7  # the share of a peak rate that kernels are taken to reach
_LAUNCH_SECONDS = 3e-6

# For each multiprocessor and clock: float32 multiply-adds, and half-precision ones on tensor cores with float32 sums.
# They follow from the peak rates in NVIDIA's architecture papers. Other GPUs are taken to be like its consumer cards.
_MULTIPLY_ADDS = {70: (64, 512), 75: (64, 512), 80: (64, 1024), 90: (128, 2048), 100: (128, 4096), 103: (128, 4096)}
_CONSUMER = (128, 256)
_NVLINK_CAPABILITIES = (70, 80, 90, 100, 103)


class Interconnect(NamedTuple):
    """Nominal figures, not measured ones."""

    bandwidth: float
    latency: float


_NVLINK, _PCIE, _THROUGH_HOST = Interconnect(150e9, 10e-6), Interconnect(12e9, 15e-6), Interconnect(4e9, 60e-6)


class Gpus(NamedTuple):
    """This rank's GPU, its way to the others', and all of them as a cluster."""

    device: Device
    transport: Transport | None
    cluster: Cluster


def _refusal(fault: NoGpu, where: str = "") -> ShardwrightError:
    return ShardwrightError(f'device is "cuda", but{where} {fault.reason}. {fault.remedy} Or pass device="cpu".')


def find_gpus(wanted: str, world: World) -> Gpus | None:
    """None if steps run on CPUs, as all do if any rank lacks a GPU. Every rank must call this."""
    if wanted not in ("auto", "cuda"):
        return None
    own: NoGpu | tuple[Gpu, int]
    try:
        device = device_for(world.rank_on_host)
        own = (device.gpu, device.free_memory())
    except NoGpu as fault:
        own = fault
    world.agree("parallelize")
    found = world.gather(own)
    faults = {rank: x for rank, x in enumerate(found) if isinstance(x, NoGpu)}
    for rank, first in faults.items():
        where = f" on rank {rank}" * (len(faults) < world.size)
        if wanted == "cuda":
            raise _refusal(first, where)
        if where or not first.expected:
            warn(f'steps run on the CPU, because{where} {first.reason}. {first.remedy} device="cpu" silences this.')
        return None
    transport = transport_for(device, world) if world.size > 1 else None
    return Gpus(
        device,
        transport,
        _cluster(found, transport.choice.transport if transport else TransportKind.NCCL, world.ranks_on_host),
    )


def announce_stored_scores(graph: ShardableGraph) -> None:
    for shardable in graph.ops:
        if shardable.node.op is attention and not has_attention_kernel(
            shardable.node, graph.precision.operand(shardable, 0)
        ):
            warn(f"{shardable.node} has heads too wide for the tiled CUDA kernel, so it stores its whole score matrix.")
            return


def gpus_like_these(ranks: int) -> Cluster:
    """For planning: so many ranks, each with a GPU like this machine's first."""
    try:
        device = device_for(0)
    except NoGpu as fault:
        raise _refusal(fault) from None
    return _cluster(
        [(device.gpu._replace(identity=str(rank)), device.free_memory()) for rank in range(ranks)],
        TransportKind.NCCL,
        ranks,
    )


def usable_memory(free: int) -> int:
    """The bytes that a plan may use, of those that are free on a GPU."""
    return max(int(free * _USABLE_MEMORY) - _RESERVED_BYTES, free // 2)


def _cluster(found: list[tuple[Gpu, int]], transport: TransportKind, on_host: int) -> Cluster:
    """From each rank's GPU and its free bytes. All are taken to be like the slowest, and ranks on one to share it."""
    identities = [gpu.identity for gpu, _ in found]
    sharing = max(map(identities.count, identities))
    gpu = min((gpu for gpu, _ in found), key=lambda gpu: gpu.processors * gpu.hertz)
    plain, narrow = _MULTIPLY_ADDS.get(gpu.capability, _CONSUMER)
    flops, free = (
        2 * plain * gpu.processors * gpu.hertz * _SUSTAINED / sharing,
        min(free for _, free in found) // sharing,
    )
    link = _NVLINK if gpu.capability in _NVLINK_CAPABILITIES else _PCIE
    return Cluster(
        f"local:{len(found)} ({gpu.name})",
        len(found),
        usable_memory(free),
        flops,
        flops / 2,
        gpu.bandwidth * _SUSTAINED / sharing,
        _LAUNCH_SECONDS * sharing,
        (Level("all", len(found), *(link if transport is TransportKind.NCCL else _THROUGH_HOST)),),
        target=Target.CUDA,
        half_speedup=narrow / plain,
        float8_speedup=2 * narrow / plain * (gpu.capability >= float8.LEAST_CAPABILITY),
        matrix_efficiency=_SUSTAINED,
        processors=gpu.processors,
        host_memory=int(memory.on_host() * _PINNED_SHARE / on_host),
        kernels="Shardwright's own kernels at nominal rates",
    )
