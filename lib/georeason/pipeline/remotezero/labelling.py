"""`best_answers`: labels for unlabelled examples, from a model's own samples and a reward."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from georeason.data.examples import Example, check_images, in_split, listed, rendered, rendering_of
from georeason.pipeline.named_models import find_model
from georeason.remotezero.imitation import best_of_groups
from georeason.remotezero.method import among
from georeason.runs.folders import Run
from georeason.settings.loading import refuse_others, validated
from georeason.settings.remotezero import BestAnswersConfig
from georeason.support.errors import InputError
from georeason.train.method import Method


def best_answers(
    model: Run | Path | str, examples: Sequence[Example] | Path | str, method: Method, **settings: Any
) -> list[Example]:
    """The training examples, each labelled with the box that earned most among `method`'s samples. For `train_sft`."""
    if not isinstance(method, Method):
        raise InputError(f"method must be a Method, such as gr.Method(rewards=[...]), and not {method!r}.")
    refuse_others(settings, BestAnswersConfig.model_fields, "best_answers")
    config, found, (path, everything) = validated(BestAnswersConfig, settings), find_model(model), listed(examples)
    check_images(train := in_split(path, everything, "train"), path)
    with found.in_use(path), TemporaryDirectory() as folder:
        shown = rendered(train, rendering_of(everything, stored=found.rendering), Path(folder))
        policy = found.load()
        labelled = best_of_groups(policy, shown, among(method, train).bind(policy, cast(Any, None)), config)
    images = {example.id: example.model_dump(include={"image", "earlier_images"}) for example in train}
    return [example.model_copy(update=images[example.id]) for example in labelled]
