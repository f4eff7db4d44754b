"""What the user fixes with `plan={...}` or `--fix`, and the meshes that this leaves."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, NamedTuple

from shardwright.common.errors import ShardwrightError, suggest
from shardwright.program.sharding import Recompute

Role = Literal["any", "model", "data", "expert", "ring", "context", "tensor", "none"]
"""What ops may cut along a mesh axis. "model" is anything but the batch. "ring" is a part of "context"."""

DEGREES: tuple[Role, ...] = ("data", "expert", "context", "tensor")
"""In the order of their axes, outermost first."""

_AXES: tuple[Role, ...] = ("data", "expert", "ring", "context", "tensor")
_WORDS = {
    "schedule": ("1f1b", "zero-bubble"),
    "sequence": ("on", "off"),
    "attention": ("fused", "stored"),
    "recompute": ("none", "selective", "full"),
    "dispatch": ("all-to-all", "gather"),
    "overlap": ("on", "off"),
    "layers": ("even", "balanced"),
}


class Axes(NamedTuple):
    """A stage's mesh, without time."""

    lengths: tuple[int, ...]
    roles: tuple[Role, ...]

    def length_of(self, *roles: Role) -> int:
        return math.prod(length for length, role in zip(*self, strict=True) if role in roles)


@dataclass(frozen=True)
class Fix:
    """None leaves a choice to the search."""

    data: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    context: int | None = None
    expert: int | None = None
    zero: int | None = None
    micro_batch: int | None = None
    schedule: str | None = None
    interleave: int | None = None
    sequence: str | None = None
    attention: str | None = None
    recompute: str | None = None
    ring: int | None = None
    """How many of the context ranks pass their keys round. The others swap their rows for heads."""
    expert_tensor: int | None = None
    """The tensor degree within an expert, which is 1 or `tensor`."""
    dispatch: str | None = None
    overlap: str | None = None
    layers: str | None = None
    """How they are dealt to chunks: as many to each, as Megatron-LM does, or by their time."""

    @classmethod
    def of(cls, given: Mapping[Any, Any]) -> "Fix":
        known, found = [field.name for field in fields(cls)], dict[str, Any]()
        for key, value in given.items():
            if (name := str(key).strip().lower().replace("-", "_")) not in known:
                raise ShardwrightError(f"the plan cannot fix {key!r}. {suggest(name, known)}")
            if value is not None:
                found[name] = _word(name, value) if name in _WORDS else _number(name, value)
        if found.get("expert_tensor", 1) not in (1, found.get("tensor")):
            raise ShardwrightError(
                f"the plan fixes expert_tensor={found['expert_tensor']}. Use 1, or fix tensor and give the same number."
            )
        return cls(**found)

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in vars(self).items() if value is not None)

    @property
    def has_roles(self) -> bool:
        """Whether it says something that holds only where each axis has one use."""
        return any(
            getattr(self, name) is not None
            for name in (*DEGREES, "ring", "expert_tensor", "zero", "micro_batch", "sequence")
        )

    @property
    def levels(self) -> list[Recompute]:
        """Sequence parallelism is there to save memory, so it keeps no gathered copy."""
        named = {
            "none": [Recompute.NONE, Recompute.GATHERS],
            "selective": [Recompute.SELECTIVE],
            "full": [Recompute.FULL],
        }
        levels = named.get(self.recompute or "") or list(Recompute)[:-1]
        return [level for level in levels if level is not Recompute.NONE or self.sequence != "on"]

    def axes(self, ranks: int, usable: set[Role]) -> Iterator[Axes]:
        """For a stage of so many ranks. An open degree stays 1 unless the model can use it."""
        given = {name: getattr(self, name) for name in DEGREES}
        for own in [given, *self._within_data(given)]:
            choices = ([x] if x else divisors(ranks) if name in usable else [1] for name, x in own.items())
            ring = self.ring or 1
            found = [x for x in itertools.product(*choices) if math.prod(x) == ranks and x[2] % ring == 0]
            for data, expert, context, tensor in found:
                pairs = zip((data, expert, ring, context // ring, tensor), _AXES, strict=True)
                long = [pair for pair in pairs if pair[0] > 1] or [(1, "none")]
                yield Axes(*zip(*long, strict=True))
            if found:
                return

    def _within_data(self, given: dict[Role, int | None]) -> Iterator[dict[Role, int | None]]:
        """Megatron-LM counts the expert ranks among the data ones, which is taken if nothing else adds up. With
        `expert_tensor=1` it counts the tensor ranks among them too."""
        folded = (self.tensor or 1) if self.expert_tensor == 1 else 1
        if self.data and self.expert and self.expert % folded == 0 and self.data % (own := self.expert // folded) == 0:
            yield given | {"data": self.data // own, "expert": own}


def parse_fix(text: str) -> dict[str, str]:
    """From the command line."""
    found: dict[str, str] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, equals, value = map(str.strip, item.partition("="))
        if not (key and equals and value) or key in found:
            why = "twice" if key in found else "without a value"
            raise ShardwrightError(f"--fix names {key!r} {why}. Write it as in data=8,tensor=8,pipeline=4.")
        found[key] = value
    return found


def _word(name: str, value: Any) -> str:
    word = ("off", "on")[value] if isinstance(value, bool) else str(value).strip().lower().replace("_", "-")
    if word not in _WORDS[name]:
        raise ShardwrightError(f"the plan fixes {name}={value}. Use {' or '.join(_WORDS[name])}.")
    return word


def _number(name: str, value: Any) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, str) and value.strip().isdecimal())
    if not is_whole or isinstance(value, bool) or not (0 <= int(value) <= 3 if name == "zero" else int(value) >= 1):
        raise ShardwrightError(
            f"the plan fixes {name}={value}. Use {'0 to 3' if name == 'zero' else 'a whole number from 1 up'}."
        )
    return int(value)


def divisors(number: int) -> list[int]:
    small = [x for x in range(1, math.isqrt(number) + 1) if number % x == 0]
    return sorted({*small, *(number // x for x in small)})


def space_meshes(ranks: int, axes: int) -> list[tuple[int, ...]]:
    """With exactly so many axes, in every order."""
    if axes == 1:
        return [(ranks,)]
    return [(first, *rest) for first in divisors(ranks)[1:-1] for rest in space_meshes(ranks // first, axes - 1)]
