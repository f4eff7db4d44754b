"""What `shardwright doctor` finds out about this installation."""

import os
import re
import socket
import subprocess
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import threadpoolctl

import shardwright
from shardwright.api.devices import find_gpus
from shardwright.api.placement import Placement
from shardwright.common.errors import ShardwrightError
from shardwright.common.units import bytes_text
from shardwright.launch.ranks.mpiexec import find_mpiexec
from shardwright.runtime.cache import cache_folder
from shardwright.runtime.cpu.compiler import Compiler, CompilerError
from shardwright.runtime.cuda import library, transports
from shardwright.runtime.cuda.device import Device, device_for, visible_gpus
from shardwright.runtime.cuda.forms import LOOPS, Form, KernelKind, Trial
from shardwright.runtime.cuda.library import INSTALL, NoGpu
from shardwright.runtime.cuda.selftest.report import report
from shardwright.runtime.cuda.selftest.traffic import nccl_identity
from shardwright.runtime.cuda.selftest.verdicts import verdicts
from shardwright.runtime.cuda.vendor import cudnn
from shardwright.runtime.cuda.vendor.calls import NotOffered
from shardwright.runtime.job import cores, launcher, mpi_library
from shardwright.runtime.job.world import World

_MOST_HOSTS = 8


class Finding(NamedTuple):
    subject: str
    found: str
    remedy: str = ""
    """Empty where nothing is missing."""

    def __str__(self) -> str:
        return f"{self.subject:<10} {self.found}" + f"\n{'':<10} Remedy: {self.remedy}" * bool(self.remedy)


def examine(world: World) -> list[Finding]:
    """Every rank must call this. What differs on another rank is listed under its number."""
    own = [Finding("Version", f"shardwright {shardwright.__version__}, with its cache in {cache_folder()}")]
    mpi, has_mpi = _mpi()
    own += [mpi, _launcher(), _hosts(world), _cores(world), _compiler(), _blas()]
    try:
        device = device_for(world.rank_on_host)
        own += _gpu(device)
        gpu = (nccl_identity(device), library.nccl() is not None, has_mpi and transports.mpi_is_cuda_aware())
    except NoGpu as fault:
        own.append(Finding("GPU", f"none, because {fault.reason}. Steps run on the CPU", fault.remedy))
        gpu = None
    world.agree("doctor")
    findings, gpus = zip(*world.gather((own, gpu)), strict=True)
    listed = list(own)
    for rank, theirs in enumerate(findings):
        listed += [x._replace(found=f"on rank {rank}: {x.found}") for x in theirs if x.remedy and x not in own]
    return [*listed, _gpu_transport(gpus) if all(gpus) else _cpu_transport(world)]


def self_test_report(world: World) -> tuple[list[str], bool]:
    """The self-test's report, and whether nothing failed. Every rank must call this."""
    gpus = find_gpus("cuda", world)
    assert gpus is not None
    return report(gpus.device, world)


def _mpi() -> tuple[Finding, bool]:
    """And whether the library loads."""
    try:
        mpi = mpi_library.load()
    except ShardwrightError as error:
        cause = str(error).removeprefix("MPI ").removesuffix(f". {mpi_library.INSTALL}")
        return Finding("MPI", f"{cause}, so only one rank can run", mpi_library.INSTALL), False
    name = " ".join(re.split("[,\n\0]", mpi.Get_library_version())[0].split())
    if chosen := os.environ.get(mpi_library.LIBRARY):
        name += f", from {chosen}"
    return Finding("MPI", name), True


def _launcher() -> Finding:
    if protocol := launcher.protocol():
        return Finding("Launcher", f"{mpi_library.parent_launcher() or 'unknown'}, which speaks {protocol.value}")
    try:
        return Finding("Launcher", f"-n and --hosts use {find_mpiexec()}")
    except ShardwrightError:
        return Finding("Launcher", "none for this MPI library, so -n and --hosts cannot work", mpi_library.INSTALL)


def _cores(world: World) -> Finding:
    own, wanted = cores.Allowance.own(), cores.wanted_threads()
    share, present = cores.even_share(world.ranks_on_host), os.cpu_count() or 1
    found = f"{_count(world.threads, 'thread')} for this rank{', as OMP_NUM_THREADS says' * bool(wanted)}"
    found += f"; it may run on {len(own.cores)} of {_count(present, 'core')}"
    if own.quotas:
        found += f", within a quota of {min(own.quotas.values()):g}"
    if world.threads > max(share, 1):
        return Finding("Cores", found, "Lower or unset OMP_NUM_THREADS: there are more threads than cores.")
    if world.size > 1 and not wanted and not own.quotas and len(own.cores) <= 2 <= present / world.ranks_on_host / 2:
        remedy = "If the other cores are yours, add `--bind-to none` to mpirun or `--cpus-per-task` to srun."
        return Finding("Cores", found, remedy)
    return Finding("Cores", found)


def _hosts(world: World) -> Finding:
    placement = Placement.of(world, "doctor")
    launchers_rank = mpi_library.load().COMM_WORLD.rank if world.size > 1 else 0
    names, numbers = zip(*world.gather((socket.gethostname(), launchers_rank)), strict=True)
    hosts = [f"{names[first]} ({_count(ranks, 'rank')})" for first, ranks in Counter(placement.hosts).items()]
    found = ", ".join(hosts[:_MOST_HOSTS]) + f" and {len(hosts) - _MOST_HOSTS} more" * (len(hosts) > _MOST_HOSTS)
    if list(numbers) != sorted(numbers):
        found += "; ranks are numbered host by host, not as the launcher dealt them"
    return Finding("Hosts", found, "Start as many ranks on each host." * bool(placement.fault))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number > 1)}"


def _compiler() -> Finding:
    try:
        compiler = Compiler()
        compiler.kernel("mask.c", AS_WORDS=0)
    except CompilerError as error:
        return Finding("Compiler", f"{error}, so CPU steps run on NumPy", "Install gcc or clang, or set CC.")
    said = subprocess.run([compiler.program, "--version"], capture_output=True, text=True, check=False).stdout
    return Finding("Compiler", f"{compiler.program}: {next(iter(said.splitlines()), 'no version given')}")


def _blas() -> Finding:
    loaded = [x for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"]
    if loaded:
        name, version, threads = (loaded[0][key] for key in ("internal_api", "version", "num_threads"))
        return Finding("BLAS", f"{name} {version}, with {_count(threads, 'thread')} for this rank")
    built_with = np.show_config(mode="dicts")["Build Dependencies"].get("blas", {})
    if built_with.get("found"):
        return Finding("BLAS", f"{built_with['name']}, whose threads cannot be shared out among ranks")
    return Finding("BLAS", "none, so products on the CPU are very slow", "Install NumPy's wheel from PyPI.")


def _gpu(device: Device) -> Iterator[Finding]:
    for gpu in visible_gpus():
        yield Finding("GPU", f"{gpu.number}: {gpu.name}, capability {gpu.capability / 10}, {bytes_text(gpu.memory)}")
    trial = Trial(KernelKind(LOOPS, ("float32",)), Form.GENERAL)
    if fault := verdicts(device).of([trial], again=True)[trial].fault:
        yield Finding("CUDA", f"{device.versions()}; a trial kernel failed ({fault})", f"Update the driver. {INSTALL}")
    else:
        yield Finding("CUDA", f"{device.versions()}; a trial kernel ran")
    try:
        yield Finding("cuDNN", cudnn.version(device))
    except NotOffered as reason:
        yield Finding("cuDNN", f"{reason}, so attention and convolutions are slower", INSTALL)
    nccl = library.nccl()
    if nccl is None:
        yield Finding("NCCL", "not installed, so traffic between GPUs is slow", INSTALL)
    else:
        version = nccl.get_version()
        yield Finding("NCCL", f"{version // 10000}.{version // 100 % 100}.{version % 100}")


def _gpu_transport(gpus: tuple[tuple[str, bool, bool], ...]) -> Finding:
    identities, has_nccl, cuda_aware = zip(*gpus, strict=True)
    choice = transports.choose(identities, all(has_nccl), all(cuda_aware))
    if len(gpus) > 1:
        because = f", because {choice.reason}" * bool(choice.reason)
        return Finding("Transport", f"{choice.transport.value} for these {len(gpus)} ranks{because}", choice.remedy)
    shared = transports.choose(identities * 2, all(has_nccl), all(cuda_aware))
    found = f"{choice.transport.value} if each rank has a GPU of its own; {shared.transport.value} if they share"
    return Finding("Transport", found, choice.remedy)


def _cpu_transport(world: World) -> Finding:
    if not world.can_share_memory:
        return Finding("Transport", "MPI messages, because /dev/shm is nearly full", "Free or enlarge it.")
    return Finding("Transport", "shared memory inside a host, and MPI messages between hosts")
