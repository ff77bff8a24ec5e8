"""`georeason train --method remotezero`: one round, on images or on the windows of scenes."""

import argparse
from typing import Any

from georeason.data.examples import listed
from georeason.grounding.window_examples import window_examples
from georeason.pipeline import api
from georeason.pipeline.remotezero.labelling import best_answers
from georeason.remotezero.contrastive import is_contrastive
from georeason.remotezero.method import POLICY
from georeason.runs.folders import Run
from georeason.settings.configs import SftConfig
from georeason.settings.loading import refuse_others, validated
from georeason.settings.remotezero import BestAnswersConfig
from georeason.train.method import Method


def train_without_labels(args: argparse.Namespace, examples: Any, method: Method, settings: dict[str, Any]) -> Run:
    sampling, training = BestAnswersConfig.model_fields.keys(), SftConfig.model_fields.keys()
    if args.imitate:  # now, and not after hours of sampling
        refuse_others(settings, {*sampling, *training, *api.SHARED}, "--imitate")
        validated(SftConfig, {name: settings[name] for name in training & settings.keys()})
    if args.window:
        reward: Any = method.rewards[0]
        screens = reward.verifier not in ("", POLICY) and not reward.verifier_url and is_contrastive(reward.verifier)
        verifier = (reward.verifier, reward.verifier_side) if screens else ()
        examples = window_examples(listed(examples)[1], args.window, *verifier)
    if not args.imitate:
        return api.train_rl(args.model, examples, method, args.out, **settings)
    labelled = best_answers(
        args.model, examples, method, **{name: settings[name] for name in sampling & settings.keys()}
    )
    rest = {name: settings[name] for name in settings.keys() - (sampling - training)}
    return api.train_sft(args.model, labelled, args.out, **{"sft_validations": 0} | rest)
