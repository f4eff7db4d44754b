"""Give every buffer its place in one arena.

Temporaries are placed in two rounds, so that the work does not grow with the micro-batches. A micro-batch's way through
a chunk falls into *turns*, between which other micro-batches run. The first round packs its buffers into regions: one
for each turn, and one for each set of buffers that last from one turn to another. The second round places the regions.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.program.calls import Call, Frame, Run
from shardwright.program.instructions import Buffer, Life
from shardwright.program.ops import is_collective
from shardwright.program.program import Program
from shardwright.program.target import Target

_LINE, _PART = 64, 256
_STAGGER = 5 * _LINE  # keeps large buffers of equal, round sizes out of each other's cache sets
_IN_FLIGHT = 4
_SMALL, _LARGE = 16, 1 << 12
_FOR_EVER, _ON_HOST = 1 << 60, 1 << 56


def _room_in_lines(buffer: Buffer) -> int:
    if buffer.nbytes <= 8:
        return 8
    return -(-buffer.nbytes // _LINE) * _LINE + (_STAGGER if buffer.nbytes >= 1 << 16 else 0)


def _whole_parts(nbytes: int) -> int:
    return -(-nbytes // _PART) * _PART


def _room_in_parts(buffer: Buffer) -> int:
    """NVIDIA's libraries have their fastest kernels for addresses that are multiples of 256."""
    return _whole_parts(max(buffer.nbytes, 1))


def _room_on(target: Target) -> Callable[[Buffer], int]:
    return _room_in_parts if target is Target.CUDA else _room_in_lines


def lifetimes(calls: Iterable[Call], overlaps: bool, lives: dict[Buffer, list[int]], time: int = 0) -> list[Buffer]:
    """Note each buffer's first and last instruction, counted from `time`, and return those still being sent.

    Where communication `overlaps`, what is sent stays in place until the result is wanted, or a few more collectives
    have been started.
    """
    sending: list[tuple[Buffer, Buffer]] = []
    for function, bound, *_ in calls:
        for instruction, own in zip(function.instructions, function.uses, strict=True):
            used = [bound.get(x, x) for x in own]
            sending = sending and [pair for pair in sending[-_IN_FLIGHT:] if pair[1] not in used]
            for buffer in (*used, *(sent for sent, _ in sending)):
                lives.setdefault(buffer, [time, time])[1] = time
            if overlaps and len(used) > 1 and is_collective(instruction):
                sending.append((used[0], used[-1]))
            time += 1
    return [sent for sent, _ in sending]


def _placed(items: Sequence[tuple[int, int, int, int]]) -> list[int]:
    """The starts of items (bytes, first time, last time, start). Those whose start is -1 go largest first, each in the
    lowest gap that is free for all of its life."""
    table = np.array(items, np.int64).reshape(-1, 4)
    order = np.argsort(table[:, 1], kind="stable")
    sizes, first, last, starts = table[order].T.copy()
    stops = np.where(starts < 0, 0, starts + sizes)
    lows, highs = np.searchsorted(np.maximum.accumulate(last), first), np.searchsorted(first, last, "right")
    ends = np.where(starts < 0, -1, last)  # so that what has no place yet meets nothing
    turns = np.argsort(-sizes, kind="stable")
    turns = turns[starts[turns] < 0]
    for i, size, begins, low, high in zip(
        *(x.tolist() for x in (turns, sizes[turns], first[turns], lows[turns], highs[turns])), strict=True
    ):
        meets = ends[low:high] >= begins
        taken_from, taken_to = starts[low:high][meets], stops[low:high][meets]
        taken_from.sort()
        taken_to.sort()  # apart from the starts, which gives the same gaps
        start = 0
        if len(taken_from) and taken_from[0] < size:
            gaps = (taken_from[1:] - taken_to[:-1] >= size).nonzero()[0]
            start = taken_to[gaps[0] if len(gaps) else -1]
        starts[i], stops[i], ends[i] = start, start + size, last[i]
    return starts[np.argsort(order)].tolist()


class _Region(NamedTuple):
    first: int
    last: int
    """Turns."""
    lingers: bool = False
    """It is still being sent when its last turn ends."""


class _Packing(NamedTuple):
    places: dict[Buffer, tuple[int, int]]
    regions: list[tuple[_Region, int]]
    """With their bytes."""
    lasting: list[Buffer]


def _pieces(buffers: Sequence[Buffer]) -> list[list[Buffer]]:
    """Regions of a few, recurring sizes leave far smaller gaps, so a large buffer is a region of its own."""
    least = max(max(x.nbytes for x in buffers) // _SMALL, _LARGE)
    return [
        own for own in ([x for x in buffers if x.nbytes < least], *([x] for x in buffers if x.nbytes >= least)) if own
    ]


def _packed(
    turns: Sequence[Sequence[Call]], target: Target, handed_on: Collection[Buffer], taken: Collection[Buffer]
) -> _Packing:
    """A turn's own buffers may also lie in the parts of the other regions that are not in use at the time."""
    lives: dict[Buffer, list[int]] = {}
    bounds, lingering, room = [0], set[Buffer](), _room_on(target)
    for calls in turns:
        lingering.update(x for x in lifetimes(calls, target.can.overlaps, lives, bounds[-1]))
        bounds.append(bounds[-1] + sum(len(call.function.instructions) for call in calls))
    members: dict[_Region, list[Buffer]] = defaultdict(list)
    own, turn_at = list[Buffer](), np.repeat(np.arange(len(turns)), np.diff(bounds)).tolist()
    for buffer, life in lives.items():
        if buffer.life is Life.TEMPORARY and buffer not in taken:
            first, last = turn_at[life[0]], len(turns) if buffer in handed_on else turn_at[life[1]]
            lingers = last < len(turns) and buffer in lingering and life[1] + 1 == bounds[last + 1]
            life[1] = life[1] if last < len(turns) else _FOR_EVER
            (own if first == last and not lingers else members[_Region(first, last, lingers)]).append(buffer)

    items: list[tuple[int, int, int, int]] = []
    packing, starts = _Packing({}, [], [x for x in lives if x.life is Life.LASTING]), [0]
    pieces = [(region, piece) for region, buffers in members.items() for piece in _pieces(buffers)]
    for region, buffers in pieces:
        size = 0
        for buffer in sorted(buffers, key=lambda x: (room(x) < _LINE, lives[x][1])):
            packing.places[buffer] = len(packing.regions), size
            items.append((room(buffer), lives[buffer][0], lives[buffer][1], starts[-1] + size))
            size += room(buffer)
        packing.regions.append((region, size := _whole_parts(size)))
        items += [(size, 0, bounds[region.first] - 1, starts[-1])] if bounds[region.first] else []
        items += [(size, bounds[region.last + 1], _FOR_EVER, starts[-1])] if region.last + 1 < len(turns) else []
        items.append((_PART, 0, _FOR_EVER, starts[-1] + size))  # no buffer may lie across two regions
        starts.append(starts[-1] + size + _PART)
    sizes = [0] * len(turns)
    found = _placed([*((room(x), lives[x][0], lives[x][1], -1) for x in own), *items])
    for buffer, start in zip(own, found, strict=False):
        number, turn = bisect.bisect(starts, start) - 1, turn_at[lives[buffer][0]]
        packing.places[buffer] = number + turn * (number == len(pieces)), start - starts[number]
        sizes[turn] = max(sizes[turn], start + room(buffer) - starts[-1])
    packing.regions.extend((_Region(turn, turn), _whole_parts(size)) for turn, size in enumerate(sizes))
    return packing


def assign_offsets(program: Program, target: Target = Target.CPU, handed_on: Collection[Buffer] = ()) -> None:
    """`handed_on` are temporaries that a micro-batch leaves to the program's last frame."""
    program.overlaps = target.can.overlaps
    turns: dict[Frame, list[tuple[int, list[Run]]]] = defaultdict(list)
    computes = []
    for time, (frame, group) in enumerate(itertools.groupby(program.runs(), lambda run: run.frame)):
        turns[frame].append((time, runs := list(group)))
        computes += [time] * any(run.computes for run in runs)
    known: dict[tuple, _Packing] = {}
    items = []
    for frame, own in turns.items():
        key = tuple(tuple(id(run.calls) for run in runs) for _, runs in own)
        if key not in known:
            calls = [[call for run in runs for call in run.calls] for _, runs in own]
            is_last = frame is next(reversed(turns))
            known[key] = _packed(calls, target, *((), handed_on) if is_last else (handed_on, ()))
        frame.places, times = known[key].places, [*(time for time, _ in own), _FOR_EVER]
        for (first, last, lingers), size in known[key].regions:
            later = bisect.bisect(computes, times[last]) if lingers else -1
            stop = times[last] if not lingers else computes[later] if later < len(computes) else _FOR_EVER
            items += [(size, times[first], stop, -1)] if size else []
        frame.regions = [size for _, size in known[key].regions]
    slots = {x: whole for frame in turns for x, (whole, _) in frame.slots.items()}
    wholes = slots | {x: whole for x, (whole, *_) in program.moving.items()}
    lasting = [*(x.buffer for x in program.io_buffers()), *(x for packing in known.values() for x in packing.lasting)]
    base = _lay_out(program, [wholes.get(x, x) for x in lasting], _room_on(target))
    starts = _placed(items)
    program.memory, found = (
        base + max((x + item[0] for x, item in zip(starts, items, strict=True)), default=0),
        iter(starts),
    )
    for frame in turns:
        frame.regions = [base + (next(found) if size else 0) for size in frame.regions]
    for frame in turns if handed_on else ():
        for buffer in (x for x in handed_on if x in frame.places):
            buffer.offset = frame.regions[frame.places[buffer][0]] + frame.places[buffer][1]


def _lay_out(program: Program, lasting: Iterable[Buffer], room: Callable[[Buffer], int]) -> int:
    """End to end, by kind. What lies in the host's memory gets offsets far beyond the arena's."""
    program.buffers, base = sorted(dict.fromkeys(lasting), key=lambda x: -x.nbytes), _ON_HOST
    for buffer in (x for x in program.buffers if x.on_host):
        buffer.offset, base = base, base + room(buffer)
    program.host_memory, base = base - _ON_HOST, 0
    for part in ("state", "constant", "work"):
        program.work_start = base
        for buffer in (x for x in program.buffers if not x.on_host):
            if part == ("state" if buffer.name else "work" if buffer.data is None else "constant"):
                buffer.offset, base = base, base + room(buffer)
        base = _whole_parts(base)
    return base
