"""An RL method is four choices. EAR, RemoteZero and Tree-GRPO are three values of them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from peft import PeftModel
from torch import Tensor

from georeason.backbones import Backbone
from georeason.engine import Node, Rollout, Sampling
from georeason.engine.policy import Policy
from georeason.rewards.functions import RewardFunction
from georeason.support.errors import InputError
from georeason.train.grpo import Groups, group_advantages
from georeason.train.losses import Loss, grpo_loss

# From the end of each question, with a seed each, to that question's root-to-leaf paths.
# Its attribute `leaves`, if it has one, says how many, so that no more questions grow at once than fit in memory.
Explore = Callable[[Backbone, Sequence[Node], Sampling, Sequence[Hashable]], list[list[Rollout]]]
# From one question's paths and rewards to an advantage per path: a number, or one for each token.
Advantages = Callable[[Sequence[Rollout], Tensor], Sequence[Tensor]]


@dataclass(frozen=True, kw_only=True)
class Method:
    """How trees grow, what a leaf earns, how rewards become advantages, and how advantages become a loss.

    A reward that needs a model is an object with `bind(policy, adapter)`, which returns the reward function when
    training starts. Its `inputs()`, if it has them, name the content of that model for the run's identity.
    """

    explore: Explore = Groups(8)  # noqa: RUF009  # it is frozen
    rewards: Sequence[RewardFunction | Any]  # they are added up
    advantages: Advantages = group_advantages
    loss: Loss = grpo_loss

    def __post_init__(self) -> None:
        if not isinstance(self.rewards, list | tuple) or not self.rewards:
            raise InputError("A Method needs a list of rewards, such as rewards=[*gr.ear_rewards(), my_reward].")
        object.__setattr__(self, "rewards", tuple(self.rewards))  # so that equal methods compare equal
        for part in self.parts:
            if not (callable(part) or hasattr(part, "bind")):
                raise InputError(f"Each part of a Method must be a function, and {part!r} is not. See docs/methods.md.")

    @property
    def parts(self) -> tuple[Any, ...]:
        return *self.rewards, self.explore, self.advantages, self.loss

    def inputs(self) -> dict[str, Any]:
        return {k: v for reward in self.rewards if hasattr(reward, "inputs") for k, v in reward.inputs().items()}

    def bind(self, policy: Policy, adapter: PeftModel) -> Self:
        return replace(self, rewards=[r.bind(policy, adapter) if hasattr(r, "bind") else r for r in self.rewards])
