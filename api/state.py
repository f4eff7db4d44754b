"""All that a step would need to go on elsewhere, and its way to and from a checkpoint."""

import json
import os
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwright.api import loading
from shardwright.api.batches import STRUCTURE, difference
from shardwright.api.engine import Engine, Survey
from shardwright.api.measuring.machine import usable_memory
from shardwright.api.shards import Key
from shardwright.api.stored import grids
from shardwright.common.bounded_files import MIB
from shardwright.common.errors import ShardwrightError, warn
from shardwright.frontends.live.recordings import Member
from shardwright.frontends.torch.optim import Following
from shardwright.graph.floats import to_full
from shardwright.graph.links import Link, checksum
from shardwright.graph.parameter import Initial, constant
from shardwright.program.target import Target
from shardwright.runtime import waiting
from shardwright.runtime.checkpoints import saving
from shardwright.runtime.checkpoints.extra import encode
from shardwright.runtime.checkpoints.manifest import CACHE, EXTRA, FILE, UPDATES, WEIGHT, Facts
from shardwright.runtime.checkpoints.reading import Checkpoint
from shardwright.runtime.checkpoints.saving import TensorToSave
from shardwright.runtime.cuda.vendor.choices import choices

_KERNELS = ".kernels"  # the choices among a GPU's kernels, under a name that no table has
_MOST_HELD = 256 * MIB  # of what a load has checked, and has yet to put in place


class _Checked(NamedTuple):
    """What a rank has read of a checkpoint."""

    reading: loading.Reading
    sliced: list[Key]
    whole: dict[Key, np.ndarray]
    """Tensors for which the present plan has no shards."""
    counts: dict[str, int]
    constants: dict[str, np.ndarray]
    """Those that differ from the model's."""
    slots: dict[str, np.ndarray | None]
    """For each table in host memory, what its cache held."""
    kernels: np.ndarray | None
    groups: Any
    extra: Any


class StepState:
    def __init__(self, engine: Engine, files: Callable[[], Mapping[str, bytes]]) -> None:
        self._engine, self._model, self._world, self._files = engine, engine.model, engine.world, files
        self._optimizer = engine.optimizing and engine.optimizing.optimizer
        self._choices = choices(engine.gpus.device, engine.world) if engine.gpus else None
        self._is_torn = False
        self._left_out: Collection[str] = ()

    def leave_out(self, names: Collection[str], files: Mapping[str, bytes]) -> None:
        """Neither save nor load these frozen weights. The further files say where they are to be had."""
        own = self._files
        self._left_out, self._files = set(names), lambda: {**own(), **files}

    def _members(self, survey: Survey) -> dict[str, Member]:
        return {name: x for name, x in survey.members.items() if name not in self._left_out}

    def settled(self, call: str) -> Survey:
        """The model, once the script's edits are in the shards. Every rank must call this."""
        survey, digests = self._world.together(call, self._engine.survey, lambda found: found.digest)
        if len(set(digests)) > 1:
            raise difference([{STRUCTURE: digest} for digest in digests])
        self._engine.synchronise(survey, call)
        found: Survey = survey
        return found

    def check_whole(self) -> None:
        if self._is_torn:
            raise ShardwrightError("a load was cut short, so the step holds parts of two states. Load a checkpoint.")

    def _room(self) -> int:
        """The bytes of host memory that this rank may take beside its programs."""
        variants, free = self._engine.deployment.variants, usable_memory(self._world.ranks_on_host)
        is_cpu = variants.setting.cluster.target.device is Target.CPU
        return min(free, variants.setting.memory_limit - variants.memory) if is_cpu else free

    @waiting.at_length()
    def save(
        self, call: str, folder: str | os.PathLike[str], extra: Any, wait: bool, after: Callable[[], None]
    ) -> None:
        survey, constants = self.settled(call), self._model.constants()

        def described() -> tuple[Path, Facts, list[np.ndarray]]:
            self.check_whole()
            arrays: list[np.ndarray] = []
            return _checked_path(folder).resolve(), self._facts(survey, constants, encode(extra, arrays)), arrays

        def digest(found: tuple[Path, Facts, list[np.ndarray]]) -> int:
            return zlib.crc32(json.dumps(found[1].extra).encode(), checksum(found[2]))

        (path, facts, arrays), digests = self._world.together(call, described, digest)
        saving.finish(call)
        if len(set(digests)) > 1:
            warn("the ranks passed different extra data to save, and only rank 0's is kept. Pass the same on all.")
        with self._engine.deployment.shards.changing():
            for share in self._engine.deployment.on_host.values():
                share.flush()
        entries = self._entries(survey, constants)
        entries |= {f"{EXTRA}:{number}": TensorToSave.uncut(x) for number, x in enumerate(arrays)}
        saving.save(self._world, call, path, facts, entries, None if wait else self._room(), after)

    def _facts(self, survey: Survey, constants: Mapping[str, np.ndarray], extra: Any) -> Facts:
        names = [*(x.names for x in self._members(survey).values()), *((name,) for name in constants)]
        engine, optimizer, keys = self._engine, self._optimizer, set(self._model.state_keys())
        return Facts(
            int(engine.count),
            int(engine.updates),
            engine.deployment.variants.setting.compiler.seed,
            engine.loss_scale.factor,
            engine.loss_scale.good_steps,
            type(optimizer).__name__ if optimizer else None,
            encode(optimizer.settings(), []) if isinstance(optimizer, Following) else None,
            extra,
            {own[0]: [name for name in own if name in keys] for own in names},
        )

    def _slots(self, survey: Survey) -> dict[str, Sequence[str]]:
        return {x: survey.structures[group][0] for x, group in survey.held.items() if x not in self._left_out}

    def _entries(self, survey: Survey, constants: Mapping[str, np.ndarray]) -> dict[str, TensorToSave]:
        """A weight's count of updates is saved only where it is not the step's."""
        engine, deployment, slots = self._engine, self._engine.deployment, self._slots(survey)
        links: dict[Key, Link | None] = {}
        for name, member in self._members(survey).items():
            links[WEIGHT, name] = self._model.link_of(member)
            for slot in slots.get(name, ()):
                assert engine.optimizing is not None
                links[slot, name] = engine.optimizing.link(member, slot)
        bound = engine.links(survey)
        kept = {key: deployment.shards.of[key].kept.saved for key in links if key in bound}
        entries = {
            ":".join(key): TensorToSave(own.dtype, grid, own.read)
            for (key, own), grid in zip(kept.items(), grids(list(kept.values())), strict=True)
        }
        if self._world.rank == 0:
            uncut = {
                ":".join(key): to_full(x.values()) for key, x in links.items() if x is not None and key not in kept
            }
            uncut |= {f"{WEIGHT}:{name}": array for name, array in constants.items()}
            for name, count in survey.counts.items():
                if slots.get(name) and (count != engine.updates or f"{slots[name][0]}:{name}" not in entries):
                    uncut[f"{UPDATES}:{name}"] = np.array(count, np.int64)
            uncut |= {f"{CACHE}:{name}": share.slots() for name, share in deployment.on_host.items()}
            uncut |= {f"{FILE}:{name}": np.frombuffer(content, np.uint8) for name, content in self._files().items()}
            if self._choices and self._choices.names:
                uncut[f"{CACHE}:{_KERNELS}"] = np.frombuffer(self._choices.saved(), np.uint8)
            entries |= {key: TensorToSave.uncut(array) for key, array in uncut.items()}
        return entries

    @waiting.at_length()
    def load(self, call: str, folder: str | os.PathLike[str]) -> Any:
        world, deployment = self._world, self._engine.deployment
        world.together(call, lambda: _checked_path(folder))
        saving.finish(call)
        survey = self.settled(call)
        room, checkpoint = min(self._room(), _MOST_HELD), loading.open_on_all(world, call, folder)
        with np.errstate(over="ignore"):
            checked = loading.on_all(world, call, lambda: self._read(checkpoint, survey, room))
            self._replace_state(survey, checked)
            world.agree(call)
            with deployment.shards.changing():
                self._is_torn = True
                loading.on_all(world, call, checked.reading.put_in_place)
                for name, slots in checked.slots.items():
                    deployment.on_host[name].restore(slots)
        rounded = set().union(*world.gather(checked.reading.changed))
        shards = deployment.shards
        shards.changed(key for key in checked.sliced if shards.of[key].is_exact or key[1] in rounded)
        for name, array in checked.constants.items():
            self._model.set_constant(name, array)
        self._is_torn = False
        if self._choices and checked.kernels is not None:
            self._choices.restore(checked.kernels.tobytes())
        self._take(checkpoint.facts, checked.groups)
        return checked.extra

    def _replace_state(self, survey: Survey, checked: _Checked) -> None:
        """The optimizer gets new tensors, as from its `load_state_dict`."""
        optimizing, shards, slots = self._engine.optimizing, self._engine.deployment.shards, self._slots(survey)
        for (kind, name), values in checked.whole.items():
            if kind == WEIGHT:
                self._model.link_of(survey.members[name]).overwrite(values)
        for name, count in checked.counts.items():
            assert optimizing is not None
            optimizing.clear(member := survey.members[name])
            if count:
                optimizing.set_count(member, count)
            for slot in slots[name] if count else ():
                link = optimizing.new_link(member, slot)
                link.start_from(Initial(link.shape, constant(0), (0, 0)))
                if (slot, name) in checked.whole:
                    link.overwrite(checked.whole[slot, name])
                else:
                    shards.bind((slot, name), link)

    def _read(self, checkpoint: Checkpoint, survey: Survey, room: int) -> _Checked:
        engine, model, optimizer = self._engine, self._model, self._optimizer
        shards, saved, bound = engine.deployment.shards, loading.saved_names(checkpoint), engine.links(survey)
        constants = {name: x for name, x in model.constants().items() if not model.accepts(name)}
        assigned = {name: own for name, own in saved.items() if model.accepts(name) and name not in survey.members}
        links = {name: model.link_of(member) for name, member in self._members(survey).items()}
        wanted = {survey.members[name].names: (link.shape, link.dtype) for name, link in links.items()}
        wanted |= {(name,): (x.shape, x.dtype) for name, x in constants.items()}
        names, slots = loading.matched_weights(checkpoint, wanted, assigned.values()), self._slots(survey)
        counts = loading.matched_state(checkpoint, slots, survey.groups, names) if optimizer else {}
        keys = [(WEIGHT, name) for name in links] + [(x, name) for name in counts if counts[name] for x in slots[name]]
        tensors = {key: checkpoint.tensors[f"{key[0]}:{names[key[1]]}"] for key in keys}
        groups = checkpoint.decoded(checkpoint.facts.groups)
        if isinstance(optimizer, Following) and groups is not None:
            optimizer.check_settings(groups, checkpoint.folder)
        found = {name: checkpoint.tensors[f"{WEIGHT}:{names[name]}"].whole(x.dtype) for name, x in constants.items()}
        found = {name: x for name, x in found.items() if x.tobytes() != constants[name].tobytes()}
        caches = {name: x.numpy() for name, x in checkpoint.of_kind(CACHE).items()}
        for file in checkpoint.of_kind(FILE).values() if self._world.rank == 0 else ():
            file.numpy()  # no rank needs them, but an export will
        return _Checked(
            loading.Reading([(shards.of[key].kept, x) for key, x in tensors.items() if key in bound], room),
            [key for key in keys if key in bound],
            {key: x.numpy() for key, x in tensors.items() if key not in bound},
            counts,
            found | {name: checkpoint.tensors[f"{WEIGHT}:{own}"].numpy() for name, own in assigned.items()},
            {name: caches.get(names[name]) for name in engine.deployment.on_host if name in names},
            caches.get(_KERNELS),
            groups,
            checkpoint.decoded(checkpoint.facts.extra),
        )

    def _take(self, facts: Facts, groups: Any) -> None:
        engine, optimizer = self._engine, self._optimizer
        engine.count, engine.updates, engine.passes = facts.step, facts.updates, 0
        engine.loss_scale.factor, engine.loss_scale.good_steps = facts.loss_scale, facts.steps_at_scale
        if isinstance(optimizer, Following) and groups is not None:
            optimizer.restore(groups)
        if engine.deployment.variants.reseed(facts.seed):
            warn(
                f"the step goes on with the checkpoint's seed, {facts.seed}, so its program is built again. "
                f"Pass seed={facts.seed} to save that time."
            )
        if optimizer is not None and type(optimizer).__name__ != facts.optimizer:
            warn(
                f"the checkpoint's optimizer was {facts.optimizer}, and {type(optimizer).__name__} takes over from it."
            )
        if isinstance(optimizer, Following) and optimizer.is_scheduled and facts.extra is None:
            warn(
                "the optimizer has a scheduler, whose state is not in the checkpoint. Save it with "
                'extra={"scheduler": scheduler.state_dict()}, and pass that to its load_state_dict after loading.'
            )


def _checked_path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in os.fspath(folder):
        raise ShardwrightError(f"the checkpoint's folder is {folder!r}. Pass a path.")
    return Path(folder).expanduser()
