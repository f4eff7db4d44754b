"""A PyTorch module without its weights, from which the model can be followed again on other inputs."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardwright.graph.errors import ShardwrightError


class Skeleton:
    """A copy of a module and its loss function as they are now, with the parameters on the meta device."""

    def __init__(self, module: torch.nn.Module, loss_fn: Callable[..., Any] | None) -> None:
        self._originals = {name: weakref.ref(x) for name, x in module.named_parameters()}
        self._on_meta = any(x.is_meta for x in module.parameters())
        self._copied: Any = None
        self._failure = ""
        try:
            self._copied = _with_empty_weights(module, loss_fn, "meta")
        except Exception as error:  # whatever a user's attribute raises: only `rebuilt` is the worse for it
            self._failure = f"{type(error).__name__}: {error}"

    def rebuilt(self) -> tuple[torch.nn.Module, Callable[..., Any] | None]:
        """The module and the loss function. The weights' memory is never touched, so it takes addresses only."""
        if self._copied is None:
            raise ShardwrightError(
                f"the model must be followed again for this batch, but could not be copied ({self._failure}). "
                "Pass batches like the example, or make the module work with copy.deepcopy."
            )
        module, loss_fn = self._copied
        return _with_empty_weights(module, loss_fn, "meta" if self._on_meta else "cpu")

    def originals(self) -> dict[str, torch.Tensor]:
        """The user's parameters that are still alive. A closure in the copy reads these, not the copy's own."""
        return {name: found for name, reference in self._originals.items() if (found := reference()) is not None}


def _with_empty_weights(module: torch.nn.Module, loss_fn: Any, device: str) -> Any:
    replaced: dict[int, Any] = {
        id(x): torch.nn.Parameter(torch.empty_like(x, device=device), x.requires_grad) for x in module.parameters()
    }
    for part in module.modules():
        for held in (*vars(part).values(), *part.buffers(recurse=False)):
            if not torch.is_tensor(held) or id(held) in replaced:
                continue
            if held.grad_fn is not None:  # made from the weights by a hook or an earlier call, which deepcopy refuses
                replaced[id(held)] = held.detach().to("meta" if held.is_meta else "cpu", copy=True)
            elif held.device.type not in ("cpu", "meta"):
                replaced[id(held)] = held.cpu()
    return copy.deepcopy((module, loss_fn), replaced)
