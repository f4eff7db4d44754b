"""An op whose shards exchange data among themselves, because an axis cuts two of its factors at once."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, Self

from shardwright.graph.ir import Value
from shardwright.graph.place import Box
from shardwright.strategies.factors import Assignment, Joint, OpFactors
from shardwright.strategies.layout import Position


class JointCut(NamedTuple):
    """As one rank sees it. Its group is the ranks along all axes with a joint cut."""

    factors: OpFactors
    assignment: Assignment
    position: Position
    axes: tuple[int, ...]
    joint: Joint
    """That of the first of those axes. The others have the same method and the same second factor."""

    @classmethod
    def of(cls, factors: OpFactors, assignment: Assignment, position: Position) -> Self | None:
        found = {axis: joint for axis, entry in enumerate(assignment) if (joint := factors.joint(entry))}
        return cls(factors, assignment, position, tuple(found), found[min(found)]) if found else None

    @property
    def members(self) -> int:
        return math.prod(self.position.mesh[axis] for axis in self.axes)

    def boxes(self, number: int | None = None) -> list[Box]:
        """Each member's part of the op's factors, as the input of this number has them, or else the outputs."""
        assignment = self.factors.seen_by(self.assignment, number)
        return [peer.box(self.factors.sizes, assignment) for peer in self.position.group(self.axes)]


class JointRun(Protocol):
    """One rank's forward pass of such an op."""

    @property
    def result(self) -> Value: ...

    def gradients(
        self, grad: Value, fresh: Mapping[int, Value], wanted: Collection[int], puts_off_weights: bool
    ) -> Mapping[int, Value]:
        """Of the `wanted` inputs. `fresh` has those that were fetched again, so that the first copies can go."""
