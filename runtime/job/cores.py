"""Share a host's cores out among its ranks."""

import operator
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from shardwright.common import cgroups
from shardwright.runtime.job import launcher

_Result = TypeVar("_Result")


class Allowance(NamedTuple):
    """What a process may use. Others may have a claim to the same cores and quotas."""

    cores: set[int]
    quotas: dict[tuple[int, int], float]

    @classmethod
    def own(cls) -> "Allowance":
        return cls(launcher.usable_cores(), cgroups.cpu_quotas())

    @property
    def alone(self) -> float:
        """In cores, with no other claim."""
        return self.share([self])

    def share(self, claims: Sequence["Allowance"]) -> float:
        """In cores. `claims` are those of all the host's ranks, this one included."""
        shares = [len(self.cores) / sum(not self.cores.isdisjoint(other.cores) for other in claims)]
        shares += [quota / sum(group in other.quotas for other in claims) for group, quota in self.quotas.items()]
        return min(shares)


_claims: list[Allowance] = []


def note_claims(claims: Sequence[Allowance]) -> None:
    """Of all ranks on this host, once the job is known."""
    _claims[:] = claims


def even_share(ranks: int) -> float:
    """The cores for each of so many ranks, if they share all that this host's ranks have, or else this process."""
    claims = _claims or [Allowance.own()]
    return sum(claim.share(claims) for claim in claims) / ranks


def wanted_threads() -> int | None:
    """OMP_NUM_THREADS, which may list a number for each level of nesting."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) else None


def threads_for(share: float) -> int:
    return wanted_threads() or max(1, int(share))


def side_by_side(jobs: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """For jobs that wait for a compiler. A rank may build a program for the others as it exits, when Python starts no
    more threads."""
    if len(jobs) > 1 and threading.main_thread().is_alive():
        with ThreadPoolExecutor(len(launcher.usable_cores()) + 1) as pool:
            return list(pool.map(operator.call, jobs))
    return [job() for job in jobs]
