"""For a job that does not fit: the smallest changes with which it does. Each is checked by planning for it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from shardwright.api import clusters
from shardwright.api.request import Analysed, Request
from shardwright.common.errors import DoesNotFit, ShardwrightError
from shardwright.common.units import bytes_text
from shardwright.costmodel.cluster import Cluster
from shardwright.frontends.lora import BaseType, Lora
from shardwright.planner.make import collector_paused
from shardwright.planner.search.search import Search

_USUAL_RANK, _SHORTEST_ROW, _MOST_TRIES = 16, 16, 6
_BASE_TYPES: tuple[BaseType, ...] = ("float32", "bfloat16", "int8", "int4")


@dataclass(frozen=True)
class PlannedJob:
    analysed: Callable[["PlannedJob"], tuple[Analysed, Request]]
    spec: str
    cluster: Cluster
    rows: int | None
    length: int | None
    """Both are None if the model has batches of its own."""
    lora: Lora | None
    may_adapt: bool
    offloads: bool = False


def _search(job: PlannedJob) -> Search:
    analysed, request = job.analysed(job)
    offload = "optimizer" if job.offloads else request.offload
    return analysed.search(replace(request, shard=None, micro_batches=None, offload=offload), job.cluster)


def _with_lora(job: PlannedJob) -> Iterator[tuple[str, PlannedJob]]:
    lora = job.lora or Lora(_USUAL_RANK)
    flag = "" if job.lora else f"--lora {_USUAL_RANK} "
    for kind in _BASE_TYPES[_BASE_TYPES.index(lora.base_dtype or "float32") + bool(job.lora) :]:
        yield (
            (flag + f"--base-dtype {kind}" * (kind != "float32")).strip(),
            replace(job, lora=lora._replace(base_dtype=kind)),
        )


def _shorter(job: PlannedJob) -> Iterator[tuple[str, PlannedJob]]:
    length = job.length or 0
    while (length := 1 << max(length - 1, 1).bit_length() - 1) >= _SHORTEST_ROW:
        yield f"--seq-len {length}", replace(job, length=length)


def _fewer_rows(job: PlannedJob) -> Iterator[tuple[str, PlannedJob]]:
    rows = job.rows or 0
    while rows := rows // 2:
        yield f"--batch-size {rows}", replace(job, rows=rows)


def _offloaded(job: PlannedJob) -> Iterator[tuple[str, PlannedJob]]:
    """Alone, or else with shorter rows."""
    yield "--offload optimizer", job
    if (search := _search(job)).least_state < search.limit:
        yield from ((f"--offload optimizer {flags}", changed) for flags, changed in _shorter(job))


def _larger(job: PlannedJob, share: float) -> Iterator[tuple[str, PlannedJob]]:
    """Counts that are a power of two, or one and a half times one."""
    own = job.cluster.devices
    counts = sorted(x << power for x in (2, 3) for power in range(20))
    for count in (x for x in counts if x > own and x > math.floor(own * share) and not job.spec.startswith("local")):
        try:
            larger = replace(job, cluster=clusters.resolve(spec := clusters.with_count(job.spec, count)))
        except ShardwrightError:  # its file describes no more
            return
        yield f"--cluster {spec}, which is {count - own} more device{'s' * (count - own > 1)}", larger


@collector_paused()
def remedies(job: PlannedJob) -> list[str]:
    """A line for each kind of change that helps. Rows and batches are tried only if the weights and their state fit."""
    share, lines = (own := _search(job)).least_state / own.limit, []
    kinds = [_with_lora(job)] * job.may_adapt + [_shorter(job), _fewer_rows(job)] * (share < 1) + [_larger(job, share)]
    if not own.offload and job.cluster.host_memory and own.training is not None:
        kinds.insert(0, _offloaded(replace(job, offloads=True)))
    for changes in kinds:
        for flags, changed in itertools.islice(changes, _MOST_TRIES):
            with suppress(ShardwrightError):
                if (needed := _search(changed).fitting_memory()) is not None:
                    lines.append(f"{flags}: the leanest plan takes {bytes_text(needed)} a rank")
                    break
    return lines


def with_remedies(error: DoesNotFit, lines: Sequence[str]) -> DoesNotFit:
    if not lines:
        return error
    return DoesNotFit("\n  ".join([f"{error}\nEach of these changes was checked to fit:", *lines]))
