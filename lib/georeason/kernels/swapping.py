"""A faster module stands in for one of the model's during a pass. The model itself is not changed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

Swap = tuple[nn.Module, str, nn.Module]  # a parent, the name of its child, and what stands in for that


class StandIn(nn.Module):
    """It lasts for one pass and never has hooks, so a call need not look for any. A decode step makes hundreds."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)


@contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    originals = [(parent, name, parent._modules[name]) for parent, name, _ in swaps]
    try:
        for parent, name, module in swaps:
            parent._modules[name] = module
        yield
    finally:
        for parent, name, original in originals:
            parent._modules[name] = original
