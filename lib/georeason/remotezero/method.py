"""A round of RemoteZero as a `Method`: GRPO on groups of samples, rewarded by a verifier that sees their crops."""

from contextlib import nullcontext
from typing import Any

from peft import PeftModel
from pydantic import PositiveInt, ValidationError

from georeason.backbones import load_backbone
from georeason.engine.policy import Policy
from georeason.remotezero.reward import CropReward, Verifier
from georeason.remotezero.segmenter import Segmenter
from georeason.remotezero.verifiers import QUESTION, LocalVerifier, RemoteVerifier
from georeason.runs.content import model_content
from georeason.settings.remotezero import CropRewardConfig, ZeroMethodConfig
from georeason.support.endpoint import Endpoint
from georeason.support.errors import InputError, explain
from georeason.train.adapters import FrozenAdapter
from georeason.train.grpo import Groups
from georeason.train.method import Method

POLICY = "policy"  # as a verifier: the policy as it is when training starts


class VerifierReward(CropRewardConfig):
    """The reward by its settings. Unless `verifier` names a model, the policy's base model verifies."""

    image_tokens: PositiveInt = 841  # the most for a crop, where the verifier is another model

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(f"Bad setting of VerifierReward. {explain(error)}. See docs/api.md.") from None

    def inputs(self) -> dict[str, Any]:
        """A model at an address has only its name."""
        models = {"segmenter_model": model_content(self.segmenter)} if self.tight_reward else {}
        if self.verifier not in ("", POLICY) and not self.verifier_url:
            models["verifier_model"] = model_content(self.verifier) | {"image_tokens": self.image_tokens}
        return models

    def bind(self, policy: Policy, adapter: PeftModel | None = None) -> CropReward:
        fits = open_segmenter(self.segmenter, self.segmenter_side).fits if self.tight_reward else None
        terms = self.zero_padding, self.zero_penalty, self.zero_free_share
        return CropReward(self._verifier(policy, adapter), policy.answers_in_pixels, *terms, fits)

    def _verifier(self, policy: Policy, adapter: PeftModel | None) -> Verifier:
        question, backbone = self.verifier_question or QUESTION, policy.backbone
        weights: Any = nullcontext
        if self.verifier_url:
            return RemoteVerifier(Endpoint(self.verifier, self.verifier_url), question)
        if self.verifier not in ("", POLICY):
            revision = model_content(self.verifier).get("revision")
            backbone = load_backbone(self.verifier, self.image_tokens, None, revision)
        elif adapter:  # a new adapter changes nothing, and so stands for the base model
            weights = FrozenAdapter.copy_of(adapter) if self.verifier else FrozenAdapter(adapter)
        return LocalVerifier(backbone, question, weights, policy.token_budget)


def open_segmenter(checkpoint: str, side: int) -> Segmenter:
    return Segmenter(checkpoint, side, model_content(checkpoint).get("revision"))


def remotezero_method(config: ZeroMethodConfig) -> Method:
    """Of the first round."""
    reward = VerifierReward.of(config, image_tokens=getattr(config, "image_tokens", 841))
    return Method(explore=Groups(config.grpo_generations), rewards=[reward])


REMOTEZERO = remotezero_method(ZeroMethodConfig())
