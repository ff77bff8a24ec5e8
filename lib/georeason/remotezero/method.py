"""A round of RemoteZero as a `Method`: GRPO on groups of samples, rewarded by a verifier that sees their crops."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

from peft import PeftModel

from georeason.backbones import load_backbone
from georeason.data.examples import Example
from georeason.engine.policy import Policy
from georeason.remotezero.contrastive import CAPTION, ContrastiveVerifier, is_contrastive
from georeason.remotezero.reward import CropReward, Verifier
from georeason.remotezero.segmenter import Segmenter
from georeason.remotezero.verifiers import QUESTION, LocalVerifier, RemoteVerifier
from georeason.runs.content import model_content
from georeason.settings.loading import validated
from georeason.settings.remotezero import VerifierRewardConfig, ZeroMethodConfig
from georeason.support.endpoint import Endpoint
from georeason.train.adapters import FrozenAdapter
from georeason.train.grpo import Groups
from georeason.train.method import Method

POLICY = "policy"  # as a verifier: the policy as it is when training starts
MAX_RIVALS = 64


class VerifierReward(VerifierRewardConfig):
    """The reward by its settings. Unless `verifier` names a model, the policy's base model verifies."""

    def __init__(self, **settings: Any) -> None:
        checked = validated(VerifierRewardConfig, settings, "Bad setting of VerifierReward.", "docs/api.md")
        super().__init__(**checked.model_dump(exclude_unset=True))

    def among(self, examples: Sequence[Example]) -> Self:
        """With the commonest queries of these examples as a contrastive verifier's rivals, unless it has some."""
        common = Counter(sorted(example.query for example in examples)).most_common(MAX_RIVALS)
        return self.model_copy(update={"verifier_rivals": self.verifier_rivals or tuple(query for query, _ in common)})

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
            if is_contrastive(self.verifier, revision):
                caption = self.verifier_question or CAPTION
                return ContrastiveVerifier(self.verifier, self.verifier_rivals, caption, self.verifier_side, revision)
            backbone = load_backbone(self.verifier, self.image_tokens, None, revision)
        elif adapter:  # a new adapter changes nothing, and so stands for the base model
            weights = FrozenAdapter.copy_of(adapter) if self.verifier else FrozenAdapter(adapter)
        return LocalVerifier(backbone, question, weights, policy.token_budget)


def among(method: Method, examples: Sequence[Example]) -> Method:
    """Its rewards, told which examples it will train on."""
    return replace(method, rewards=[r.among(examples) if hasattr(r, "among") else r for r in method.rewards])


def open_segmenter(checkpoint: str, side: int) -> Segmenter:
    return Segmenter(checkpoint, side, model_content(checkpoint).get("revision"))


def remotezero_method(config: ZeroMethodConfig) -> Method:
    """Of the first round."""
    reward = VerifierReward(**config.model_dump(include={*VerifierReward.model_fields}))
    return Method(explore=Groups(config.grpo_generations), rewards=[reward])


REMOTEZERO = remotezero_method(ZeroMethodConfig())
