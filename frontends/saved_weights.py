"""What `weights=` names: safetensors, or one of our own checkpoints, which the caller has opened."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shardwright.frontends.checkpoint import open_checkpoint
from shardwright.graph.parameter import Source


@dataclass(frozen=True)
class SavedWeights:
    folder: Path
    tensors: Mapping[str, Source]
    """Under the keys of the module that was saved, so no conversion applies."""

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__


def tensors_in(weights: str | os.PathLike[str]) -> Mapping[str, Source]:
    return weights.tensors if isinstance(weights, SavedWeights) else open_checkpoint(weights)
