"""What RemoteZero's rewards prefer, and how good SAM 2's masks are. Both read test labels; training does not."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from georeason.data.answers import Entity, boxes_of
from georeason.data.examples import Prediction, Record, by_image, write_records
from georeason.data.images import open_image
from georeason.data.labels import LabelledImage
from georeason.data.masks import encode
from georeason.pipeline.models import open_policy
from georeason.pipeline.remotezero.queries import labelled_test_images
from georeason.pipeline.remotezero.rounds import starting_model
from georeason.remotezero.method import VerifierReward, open_segmenter
from georeason.remotezero.perturbations import PerturbedObject, perturbed_objects
from georeason.remotezero.reward import CropReward
from georeason.remotezero.rounds import round_names, tight_settings
from georeason.remotezero.tables import TRUE_BOXES, VERDICTS
from georeason.runs.content import model_content
from georeason.runs.folders import Run, run_folder
from georeason.runs.splits import Data
from georeason.runs.stages import Stage
from georeason.settings.combined import Settings
from georeason.settings.configs import Machine
from georeason.settings.remotezero import PerturbationConfig, SegmenterConfig
from georeason.support.batching import grouped
from georeason.support.files import digest, file_digest, write_json
from georeason.support.progress import track


def run_perturbations(settings: Settings, data: Data) -> Run:
    """Both rewards of true and perturbed boxes, from the first verifier. The tight one only where SAM 2 is used."""
    config = PerturbationConfig.of(
        settings, **tight_settings(settings.tight_reward or any(e.mask_rle for e in data.test))
    )
    images = labelled_test_images(settings, data)
    reward = VerifierReward.of(
        config,
        image_tokens=settings.image_tokens,
        segmenter_side=config.contest_segmenter_side or config.segmenter_side,
    )
    inputs = starting_model(settings, data) | reward.inputs()
    inputs["labels"] = digest([(file_digest(image.path), image.labels) for image in images])
    work = partial(_judge_perturbations, images, reward.among(data.train))
    return Stage(run_folder(settings, "rewards"), config, work, inputs, data).run(settings)


def _judge_perturbations(
    images: Sequence[LabelledImage], reward: VerifierReward, run: Run, config: PerturbationConfig, machine: Machine
) -> None:
    bound = reward.bind(open_policy(run.record["inputs"], machine.folder, machine.token_budget))
    write_json(run.folder / VERDICTS, _judge(perturbed_objects(images, config.contest_objects), bound))


def _judge(found: Sequence[PerturbedObject], reward: CropReward) -> list[dict[str, object]]:
    """Boxes are judged by image, so that SAM 2 encodes each once."""
    asked, judged = [(place, target.category) for target in found for place in target.boxes.values()], {}
    for group in track(grouped(asked, lambda pair: pair[0].image).values(), "Judging boxes"):
        boxes, paths, queries = zip(*((place.box, place.image, query) for place, query in group), strict=True)
        for key, parts in zip(group, reward.parts(boxes, paths, queries), strict=True):
            rewards = {"paper": replace(parts, fit=None).total} | ({"tight": parts.total} if reward.fits else {})
            judged[key] = rewards | {"confidence": parts.confidence}
    return [
        {"image": target.true.image} | {name: judged[place, target.category] for name, place in target.boxes.items()}
        for target in found
    ]


def run_segmentation(settings: Settings, data: Data, runs: Sequence[Run]) -> Run | None:
    """SAM 2's masks for the test examples that have one: from the true box, and from the first and last run's."""
    if not any(example.mask_rle for example in data.test):
        return None
    folder, inputs = run_folder(settings, "round_masks"), {"segmenter_model": model_content(settings.segmenter)}
    work, after = partial(_segment, data, runs), {"previous": runs[-1]}
    return Stage(folder, SegmenterConfig.of(settings), work, inputs, data, after).run(settings)


def _segment(data: Data, runs: Sequence[Run], run: Run, config: SegmenterConfig, _: Machine) -> None:
    sources: dict[str, Sequence[Record]] = {TRUE_BOXES: data.test}
    sources |= {round_names(runs)[number]: runs[number].predictions() for number in (0, -1)}
    boxes = {(name, r.id): boxes_of(r.entities, "subject") for name, records in sources.items() for r in records}
    segmenter = open_segmenter(config.segmenter, config.segmenter_side)
    found: dict[str, list[Prediction]] = {name: [] for name in sources}
    for group in track(by_image(example for example in data.test if example.mask_rle), "Segmenting"):
        keys = [(name, example.id) for example in group for name in sources if boxes[name, example.id]]
        masks = segmenter.masks(open_image(group[0].image), [boxes[key][0] for key in keys])
        for (name, id_), mask in zip(keys, masks, strict=True):
            subject = Entity(role="subject", box=boxes[name, id_][0])
            found[name].append(Prediction(id=id_, entities=[subject], mask_rle=encode(mask)))
    for name, predictions in found.items():
        write_records(run.folder / f"{name}.jsonl", predictions)
