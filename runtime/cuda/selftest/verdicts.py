"""Which trials pass on a GPU. Each runs once for a card, its driver and libraries, and this code."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from shardwright.common.errors import ShardwrightError, warn
from shardwright.runtime.cache import CachedFiles
from shardwright.runtime.cuda.binding import compiled
from shardwright.runtime.cuda.device import Device
from shardwright.runtime.cuda.forms import GRAPH, REPORT, FormChooser, Trial
from shardwright.runtime.cuda.library import first_line
from shardwright.runtime.cuda.selftest.trials import OF_LIBRARIES, ReadyCase, fault_in, prepared
from shardwright.runtime.cuda.vendor import cudnn, sites
from shardwright.runtime.cuda.vendor.calls import NotOffered
from shardwright.runtime.job.world import World

Result = TypeVar("Result")

_CALL = "parallelize"
_FILES = CachedFiles("gpu-verdicts", 4096)


class TrialResult(NamedTuple):
    fault: str = ""
    is_missing: bool = False
    """The library has no such kernel, which is nothing to warn of."""


@cache
def _source_digest() -> bytes:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


class Verdicts:
    """Of one GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        setting = (device.gpu.identity, device.versions(), device.compiler.salt, _source_digest())
        self._file = hashlib.sha256(repr(setting).encode()).hexdigest()[:24]
        self.known = self._stored()

    def _stored(self) -> dict[str, TrialResult]:
        return {key: TrialResult(*x) for key, x in json.loads(_FILES.read(self._file) or "{}").items()}

    def keep(self, new: dict[str, TrialResult]) -> None:
        self.known = self.known | self._stored() | new
        _FILES.write(self._file, json.dumps(self.known).encode())

    def _key(self, trial: Trial) -> str:
        of_cudnn = trial.kind.family in (sites.ATTENTION, sites.CONVOLUTION)
        return f"{tuple(trial.kind)} {trial.form.name} {cudnn.version(self._device) if of_cudnn else ''}"

    def of(self, trials: Iterable[Trial], again: bool = False) -> dict[Trial, TrialResult]:
        found, ready = dict[Trial, TrialResult](), dict[Trial, list[ReadyCase]]()
        for trial in dict.fromkeys(trials):
            try:
                if again or (verdict := self.known.get(self._key(trial))) is None:
                    ready[trial] = prepared(trial, self._device)
                else:
                    found[trial] = verdict
            except NotOffered as reason:
                found[trial] = TrialResult(str(reason), is_missing=True)
        if ready:
            with suppress(RuntimeError):  # together they compile faster, and a failure comes again in its own trial
                compiled(self._device, (x for own in ready.values() for case in own for x in case.commands))
            new = {trial: self._judged(trial, own) for trial, own in ready.items()}
            self.keep({self._key(trial): verdict for trial, verdict in new.items()})
            found |= new
        return found

    def _judged(self, trial: Trial, ready: Iterable[ReadyCase]) -> TrialResult:
        device = self._device
        try:
            return TrialResult(next(filter(None, (fault_in(trial, x, device) for x in ready)), ""))
        except RuntimeError as error:  # CUDA's errors are among these
            verdict = TrialResult(first_line(error))
        try:
            device.runtime.streamSynchronize(device.compute)
        except device.errors:  # after a stray access, CUDA refuses all further calls
            self.keep({self._key(trial): verdict})
            raise ShardwrightError(
                f"{trial.kind} crashed in its self-test on {device.gpu.name} ({verdict.fault}), and this process "
                f"cannot use the GPU any more. Start the job again, and it will be left out. {REPORT}"
            ) from None
        return verdict


@cache
def verdicts(device: Device) -> Verdicts:
    return Verdicts(device)


class SelfTest:
    """A job's. What fails on one rank is given up on all, since copies of a weight must round alike.

    Every rank must make each call.
    """

    def __init__(self, device: Device, world: World) -> None:
        self._own, self._world = verdicts(device), world
        self._faults: dict[Trial, str] = {}
        self._unsaid: dict[Trial, str] = {}

    def trusts(self, trial: Trial) -> bool:
        """Of one that has been proved."""
        return trial not in self._faults

    def _pass(self, work: Callable[[], tuple[Result, Collection[Trial]]]) -> tuple[Result, bool]:
        """What some work gives, and whether the trials that it names pass on all ranks."""

        def failing() -> tuple[Result, dict[Trial, TrialResult]]:
            result, trials = work()
            return result, {trial: x for trial, x in self._own.of(filter(self.trusts, trials)).items() if x.fault}

        (result, own), flags = self._world.together(_CALL, failing, lambda found: bool(found[1]))
        if not (own or any(flags)):
            return result, True
        for rank, theirs in reversed(list(enumerate(self._world.gather(own)))):
            for trial, verdict in theirs.items():
                self._faults[trial] = f"on rank {rank}, " * (self._world.size > 1) + verdict.fault
                self._unsaid |= {} if verdict.is_missing else {trial: self._faults[trial]}
        return result, False

    def prove(self, trials: Collection[Trial]) -> None:
        self._pass(lambda: (None, trials))
        self._warn()

    def with_sound_forms(self, make: Callable[[FormChooser], Result]) -> Result:
        """Make a schedule again until all of its kernels have passed."""
        while True:
            result, passes = self._pass(lambda: (make(chooser := FormChooser(self._faults)), chooser.used))
            if passes:
                self._warn()
                return result

    def _warn(self) -> None:
        for kind, fault in {trial.kind: fault for trial, fault in reversed(self._unsaid.items())}.items():
            is_optional = kind.family in OF_LIBRARIES or kind == GRAPH
            effect = "it is not used" if is_optional else "a simpler and slower form takes its place"
            warn(f"{kind} failed its self-test ({fault}), so {effect}. {REPORT}")
        self._unsaid.clear()


@cache
def self_test(device: Device, world: World) -> SelfTest:
    return SelfTest(device, world)
