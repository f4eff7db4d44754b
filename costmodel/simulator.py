"""Play a partitioned program on its streams.

All ranks of a stage do the same, so only the one with the largest shards is played. On GPUs each group's communication
has a stream of its own, which compute waits for only when it needs the result. CPUs on several hosts have one for what
passes between the hosts, and one for what passes between stages.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from shardwright.costmodel.choices import Prices
from shardwright.costmodel.communication import redistribution_seconds, route
from shardwright.costmodel.samples import Sample, Samples
from shardwright.graph.ir import Value
from shardwright.program.gradients import REDUCE, SQUARE, Delivery, squares_at_once
from shardwright.program.library import can_offload
from shardwright.program.pipeline import Message, Phase, Task, timetable
from shardwright.program.sharding import Sharding
from shardwright.program.staging import Part, Staging, parts_of, shares_of
from shardwright.program.update import RankShard
from shardwright.strategies.layout import REPLICATED, Position, Stages

KINDS = ("forward", "backward", "update", "traffic", "bubble")
_FRAGMENTATION = 1.01  # the gaps that fixed offsets leave between temporaries


class Memory(NamedTuple):
    """A rank's bytes at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    """What the forward pass keeps for the backward."""
    other: int
    """Inputs, outputs, constants, and what ops hold while they run."""

    def with_total(self, total: int) -> "Memory":
        """The same kinds, where the sum is known."""
        passing = max(total - sum(self[:3]), 0)
        return self._replace(
            activations=min(self.activations, passing), other=total - sum(self[:3]) - min(self.activations, passing)
        )


class Estimate(NamedTuple):
    """The busiest stage's seconds by kind, in which communication is what compute waits for; and each stage's
    memory."""

    forward: float
    backward: float
    update: float
    traffic: float
    bubble: float
    stages: tuple[Memory, ...]
    host_memory: int = 0
    """The most bytes that a GPU keeps in its host's memory."""

    @property
    def step_time(self) -> float:
        return self.forward + self.backward + self.update + self.traffic + self.bubble

    @property
    def peak_memory(self) -> int:
        return max(map(sum, self.stages))


class TaskRun(NamedTuple):
    """A task on its stage, or with no task the stage's update."""

    task: Task | None
    start: float
    stop: float
    live: int
    """The temporary bytes at its start."""
    course: list[tuple[float, int, int]]
    """For each of its parts, counted from its start: when that ends, the most bytes in it, and the bytes after it."""


class _Played(NamedTuple):
    seconds: float
    by_kind: Counter[str]
    tail: float
    """For how long its communication goes on afterwards."""
    tail_stream: float
    """All its seconds on the stream that does so."""
    leaves: int
    """The bytes of the gradients that it leaves to a later one."""
    net: int
    rise: int
    course: list[tuple[float, int, int]]


class _MessageCost(NamedTuple):
    stages: Stages
    sending: float
    gathering: float
    nbytes: int


class _Stage:
    def __init__(self, speed: float) -> None:
        self.speed, self.clock, self.communicating_until = speed, 0.0, 0.0
        self.runs: Counter[Hashable] = Counter()
        self.earlier: dict[str, float] = dict.fromkeys(KINDS, 0.0)
        """The seconds of a first pass."""
        self.waiting = self.left_until = 0.0
        self.live = self.peak = self.left = self.most_saved = 0


class _Simulation:
    def __init__(self, prices: Prices, staging: Staging, samples: Samples) -> None:
        self.prices, self.graph, self.cluster, sharding = prices, prices.graph, prices.cluster, staging.sharding
        self.staging, self.sharding, self.position = staging, sharding, Position.fullest(sharding.mesh)
        self.samples, self._uses = samples, {x: samples.library.use_of(self.staging, x) for x in self.staging.blocks}
        self._chunks: dict[tuple[int, bool], list[Sample]] = {}
        self._delivering: dict[tuple[Value, int], list[int]] = defaultdict(list)
        """The chunks of a stage that make gradients for a weight."""
        for block, use in self._uses.items():
            for weight in use.delivered:
                self._delivering[weight, sharding.pipeline.stage_of(block.chunk)].append(block.chunk)
        ranks = math.prod(sharding.mesh[1:])
        speeds = (self.cluster.weakest(x * ranks, (x + 1) * ranks)[0] for x in range(sharding.pipeline.stages))
        self.stages = list(map(_Stage, speeds))
        self._played: dict[Hashable, _Played] = {}
        self._keys: dict[tuple[int, Phase, bool], Hashable] = {}
        self._messages: dict[tuple[Phase, int], _MessageCost] = {}
        self.trace: list[list[TaskRun]] = []
        """Given a list for each stage, it is filled in."""

    def _chunk(self, chunk: int, is_last: bool) -> list[Sample]:
        """Its blocks, in the last micro-batch or in a typical other one."""
        mesh, stage = self.sharding.mesh, self.sharding.pipeline.stage_of(chunk)
        if (key := (chunk, is_last := is_last or mesh[0] == 1)) not in self._chunks:
            self._chunks[key], position = [], self.position._replace(stage=stage)
            for use in map(self._uses.__getitem__, self.staging.chunks[chunk]):
                own = ((weight, self._delivering[weight, stage]) for weight in (*use.delivered, *use.passed))
                deliveries = {x: Delivery(mesh[0] == 1 and chunk == c[-1], is_last and chunk == c[0]) for x, c in own}
                code = self.samples.library.block(self.staging, use, position, deliveries, is_last)
                self._chunks[key].append(self.samples.of(code, mesh))
        return self._chunks[key]

    def _update(self, stage: int, weights: Sequence[Value]) -> Iterator[tuple[Hashable, int, Sample]]:
        library, staging, mesh = self.samples.library, self.staging, self.sharding.mesh
        position, finished, updated = self.position._replace(stage=stage), [], []
        for weight in weights:
            rows = self.graph.rows_looked_up(weight) if weight in self.graph.row_sparse else None
            if not squares_at_once(staging, weight, self.cluster.target.can.overlaps):
                count = rows or (0 if (weight, stage) in self._delivering else None)
                finished.append(self.samples.of(library.finish(staging, weight, position, count), mesh))
            updated.append(self.samples.of(library.update(staging, weight, position, rows), mesh))
        for part, own in ((REDUCE, finished), (SQUARE, finished), (Part.UPDATE, updated)):
            yield from ((part, number, sample) for number, sample in enumerate(own))

    def _play(self, parts: Iterable[tuple[Hashable, int, Sample]], speed: float) -> _Played:
        """Each part comes with the number of its block or its weight."""
        by_kind = dict.fromkeys(KINDS, 0.0)
        clock, leaves, live, rise = 0.0, 0, 0, 0
        free: dict[Hashable, float] = defaultdict(float)
        busy: dict[Hashable, float] = defaultdict(float)
        arrivals: dict[int, dict[Hashable, float]] = defaultdict(dict)
        course = []
        for part, block, sample in parts:
            # What is left to a later task is charged here, without the wait.
            piece = sample.pieces[Part.ACCUMULATE if part is Part.LEAVE else part]
            if part is Part.LEAVE and piece.events:
                leaves = max(-piece.net, 1)
            live, rise, ready = (
                live + piece.net,
                max(rise, live + piece.rise),
                {} if part is Part.LEAVE else arrivals[block],
            )
            for seconds, stream, kind, contention, awaited in piece.events:
                start = max(clock, *[ready.get(result, 0.0) for result in awaited]) if awaited else clock
                if stream is not None:
                    ready[awaited[0]] = free[stream] = max(start, free[stream]) + seconds
                    busy[stream] += seconds
                    by_kind["traffic"] += contention
                    clock += contention
                else:
                    seconds /= 1 if kind == "traffic" else speed
                    by_kind["traffic"] += start - clock
                    by_kind[kind] += seconds
                    clock = start + seconds
            course.append((clock, live - piece.net + piece.rise, live))
        latest = max(free, key=free.__getitem__, default=None)
        return _Played(clock, Counter(by_kind), max(free[latest] - clock, 0), busy[latest], leaves, live, rise, course)

    def _key(self, task: Task, is_last: bool) -> Hashable:
        if (task.chunk, task.phase, is_last) not in self._keys:
            blocks, stage = self.staging.chunks[task.chunk], self.stages[self.sharding.pipeline.stage_of(task.chunk)]
            key = self._keys[task.chunk, task.phase, is_last] = len(self._keys)
            own = self._chunk(task.chunk, is_last)
            alike = (task.phase, stage.speed, *map(id, own))
            if alike not in self._played:
                makers = self.samples.shared(own, self.sharding.mesh)[0] if task.phase is Phase.FORWARD else ()
                order = parts_of(range(len(blocks)), task.phase, self.sharding.pipeline.zero_bubble)
                parts = [*((None, -1, x) for x in makers), *((part, number, own[number]) for part, number in order)]
                self._played[alike] = self._play(parts, stage.speed)
            self._played[key] = self._played[alike]
        return self._keys[task.chunk, task.phase, is_last]

    def _message(self, task: Task) -> _MessageCost:
        if (task.phase, task.chunk) not in self._messages:
            (roots, stages), mesh, precision = self.staging.carried(*task[:2]), self.sharding.mesh, self.graph.precision
            is_forward, sending, gathering, total = task.phase is Phase.FORWARD, 0.0, 0.0, 0
            for root in roots:
                layout = self.staging.layout(root) if is_forward else self.staging.gradient_layout(root)
                itemsize = (precision.stored if is_forward else precision.gradient)(root).itemsize
                sizes, shares = (
                    (self.position.elements(self.graph.factoring.sizes(root), layout),),
                    shares_of(layout, mesh),
                )
                sending += route(self.cluster, mesh, stages).direct(self.position.elements(sizes, shares) * itemsize)
                gathering += redistribution_seconds(
                    self.cluster, self.position, sizes, itemsize, shares, (REPLICATED,) * len(mesh)
                )
                total += sizes[0] * itemsize
            self._messages[task.phase, task.chunk] = _MessageCost(stages, sending, gathering, total)
        return self._messages[task.phase, task.chunk]

    def play_tasks(self) -> None:
        pipeline, count, overlaps = self.sharding.pipeline, self.sharding.mesh[0], self.cluster.target.can.overlaps
        trains = self.prices.training is not None and not self.staging.is_first_pass
        shared = [self.samples.shared(self._chunk(x, False), self.sharding.mesh)[1:] for x in range(pipeline.chunks)]
        arrivals: dict[Task, float] = {}
        links: dict[Stages, float] = defaultdict(float)
        for item in timetable(pipeline, count, trains, overlaps):
            if isinstance(item, Message):
                pair, seconds, gathering, _ = self._message(item.source)
                first, second = (self.stages[number] for number in pair.numbers)
                links[pair] = max(first.clock, second.clock, links[pair]) + seconds
                arrivals[follower := item.source.follower] = links[pair] + gathering
                if not overlaps:
                    receiver = self.stages[follower.chunk % pipeline.stages]
                    for stage in (first, second):
                        stage.clock = links[pair] + gathering * (stage is receiver)
                        stage.waiting += seconds + gathering * (stage is receiver)
                continue
            stage, is_forward = self.stages[item.chunk % pipeline.stages], item.phase is Phase.FORWARD
            key = self._key(item, not is_forward and item.micro_batch == count - 1)
            played, start = self._played[key], max(stage.clock, arrivals.pop(item, 0.0))
            delivers = item.phase is pipeline.delivering
            wait = max(stage.left_until - start - played.seconds, 0) * delivers
            stage.clock, stage.waiting = start + played.seconds + wait, stage.waiting + wait
            stage.runs[key] += 1
            if played.tail:  # it queues behind what is left of earlier tasks' communication
                stage.communicating_until = max(
                    stage.communicating_until + played.tail_stream, stage.clock - wait + played.tail
                )
                stage.left_until = stage.communicating_until * bool(played.leaves)
            made, lasting = shared[item.chunk]
            stage.live += made * is_forward
            stage.peak = max(stage.peak, stage.live + played.rise + stage.left)
            if self.trace:
                self.trace[item.chunk % pipeline.stages].append(
                    TaskRun(item, start, stage.clock, stage.live, played.course)
                )
            stage.left = played.leaves if delivers else stage.left
            stage.live += played.net - (made - lasting) * is_forward - lasting * delivers
            stage.most_saved = max(stage.most_saved, stage.live * is_forward)

    def _seconds(self, stage: _Stage) -> dict[str, float]:
        runs = [(self._played[key].by_kind, count) for key, count in stage.runs.items()]
        return {kind: stage.earlier[kind] + sum(own[kind] * count for own, count in runs) for kind in KINDS}

    def follow(self, first: "_Simulation") -> None:
        """The stages meet after a first pass, to share its totals."""
        across = route(self.cluster, self.sharding.mesh, Stages(tuple(range(len(self.stages)))))
        meeting = math.fsum(across.all_reduce(x.size * x.dtype.itemsize) for x in self.staging.timing.total_roots)
        start = max(x.clock for x in first.stages) + meeting
        for stage, before in zip(self.stages, first.stages, strict=True):
            stage.clock, stage.waiting, stage.peak = start, before.waiting + meeting, before.peak
            stage.earlier = first._seconds(before)

    def finish(self) -> Estimate:
        """The stages meet to add up the norm and share the results, and then each updates its weights."""
        mesh, model, count = self.sharding.mesh, self.graph.model, len(self.stages)
        within, across = (
            route(self.cluster, mesh, x) for x in (tuple(range(1, len(mesh))), Stages(tuple(range(count))))
        )
        meeting = sum(
            across.all_reduce(x.size * x.dtype.itemsize)
            for x in model.results
            if not self.graph.is_parameter_independent(x)
        )
        meeting += (within.all_reduce(8) + across.all_reduce(8)) * (self.prices.training is not None)
        met, end, totals = max(max(x.clock, x.communicating_until) for x in self.stages) + meeting, 0.0, []
        held: list[list[Value]] = [[] for _ in self.stages]
        for weight in (x for x in self.graph.weights if x in self.graph.trained):
            for number in self.staging.holders(weight):
                held[number].append(weight)
        for number, stage in enumerate(self.stages):
            parts = list(self._update(number, held[number]))
            if (alike := (stage.speed, *(id(sample) for _, _, sample in parts))) not in self._played:
                self._played[alike] = self._play(parts, stage.speed)
            update = self._played[alike]
            end, stage.peak = max(end, met + update.seconds + update.tail), max(stage.peak, stage.live + update.rise)
            if self.trace:
                self.trace[number].append(
                    TaskRun(None, met, met + update.seconds + update.tail, stage.live, update.course)
                )
            waits = stage.waiting + meeting + update.tail + max(stage.communicating_until - stage.clock, 0)
            total = self._seconds(stage)
            totals.append([total[kind] + update.by_kind[kind] + waits * (kind == "traffic") for kind in KINDS[:-1]])
        forward, backward, updating, traffic = busiest = max(totals, key=sum)
        bubble = max(end - sum(busiest), 0.0) if count > 1 else 0.0
        state = self._state()
        return Estimate(
            forward, backward, updating, traffic, bubble, tuple(self._memory(state)), max(x[3] for x in state)
        )

    def _state(self) -> list[list[int]]:
        """For each stage, the bytes of weights, of gradients, of the optimizer's state, and of that on the host."""
        graph, position = self.graph, self.position
        state = [[0, 0, 0, 0] for _ in self.stages]
        for value, (weight, layout, deferred, _) in self.sharding.storage.items():
            sizes, itemsize = graph.factoring.sizes(value), value.dtype.itemsize
            summed = position.elements(sizes, self.staging.gradient_layout(value) if deferred else layout)
            if value in graph.row_sparse:
                summed = 2 * graph.rows_looked_up(value) * RankShard(graph.dims(value), layout, position).matrix[1]
            for own in (state[number] for number in self.staging.holders(value)):
                own[0] += position.elements(sizes, weight) * graph.precision.stored(value).itemsize
                own[1] += summed * itemsize * (value in graph.trained)
                on_host = self.sharding.offloads and can_offload(graph, value, self.cluster.target)
                own[2 + on_host] += position.elements(sizes, layout) * itemsize * self.prices.copies(value)
        return state

    def _memory(self, state: Sequence[Sequence[int]]) -> Iterable[Memory]:
        graph, position = self.graph, self.position
        io_buffers = sum(x.size * x.dtype.itemsize for x in (*graph.model.inputs.values(), *graph.model.results))
        for root in graph.retained:  # each micro-batch's piece stays
            layout, dtype = self.staging.form(root, False)
            io_buffers += position.elements(graph.factoring.sizes(root), layout) * dtype.itemsize * position.mesh[0]
        constants = max((x.constant_bytes for own in self._chunks.values() for x in own), default=0)
        arriving = 2 * max((x.nbytes for x in self._messages.values()), default=0)
        for stage, (weights, gradients, optimizer, _) in zip(self.stages, state, strict=True):
            passing = int(stage.peak * _FRAGMENTATION) - stage.most_saved + arriving
            yield Memory(
                weights,
                gradients,
                optimizer,
                stage.most_saved,
                passing + io_buffers + constants,
            )


def _played(prices: Prices, sharding: Sharding, samples: Samples, runs: list[list[TaskRun]]) -> Estimate:
    earlier = None
    for staging in Staging(prices.graph, sharding).passes():
        simulation = _Simulation(prices, staging, samples)
        simulation.trace = runs
        if earlier is not None:
            simulation.follow(earlier)
        simulation.play_tasks()
        earlier = simulation
    return simulation.finish()


def simulate(prices: Prices, sharding: Sharding, samples: Samples | None = None) -> Estimate:
    """`samples` may be kept from one plan to the next."""
    return _played(prices, sharding, samples or Samples(prices.cluster, prices.graph, prices.training), [])


def trace(prices: Prices, sharding: Sharding, samples: Samples) -> list[list[TaskRun]]:
    """What each stage does when, in the same simulation."""
    runs: list[list[TaskRun]] = [[] for _ in range(sharding.pipeline.stages)]
    _played(prices, sharding, samples, runs)
    return runs
