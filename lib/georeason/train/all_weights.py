"""Training every weight, in place of an adapter."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from georeason.backbones import Backbone


class AllWeights(nn.Module):
    """What a trainer updates and saves: the model's weights in fp32, under their own names.

    bf16 would round small updates away. So a model in bf16 hands its gradients to these copies, and takes their values
    after each update.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.copies = backbone, dict[Tensor, Tensor]()
        for name, weight in backbone.model.requires_grad_().named_parameters():
            if weight.dtype != torch.float32:
                self.copies[weight] = nn.Parameter(weight.detach().float())
                weight.register_post_accumulate_grad_hook(self._take_gradient)
            *path, last = name.split(".")
            parent: Any = self
            for part in path:
                parent = parent._modules.setdefault(part, nn.Module())
            parent._parameters[last] = self.copies.get(weight, weight)
        self.register_load_state_dict_post_hook(lambda *_: self.update_model())

    def __getattr__(self, name: str) -> Any:
        """Trainers ask for the model's config, and for checkpointing."""
        return self._modules[name] if name in self._modules else getattr(self.backbone.model, name)

    def train(self, mode: bool = True) -> Self:
        self.backbone.model.train(mode)
        return super().train(mode)

    @torch.no_grad()
    def update_model(self) -> None:
        for weight, copy in self.copies.items():
            weight.copy_(copy)

    def frozen(self) -> Callable[[], AbstractContextManager[None]]:
        """Inside a call, the model has the weights that it has now."""
        return partial(_replaced, {weight: weight.detach().clone() for weight in self.backbone.model.parameters()})

    def _take_gradient(self, weight: Any) -> None:
        copy = self.copies[weight]
        copy.grad = weight.grad.float() if copy.grad is None else copy.grad.add_(weight.grad)
        weight.grad = None


class UpdateModel(TrainerCallback):
    def on_optimizer_step(self, *_: Any, model: AllWeights, **__: Any) -> None:
        model.update_model()


@contextmanager
def _replaced(values: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    before = {weight: weight.data for weight in values}
    try:
        for weight, value in values.items():
            weight.data = value
        yield
    finally:
        for weight, value in before.items():
            weight.data = value
