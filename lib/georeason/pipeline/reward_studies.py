"""What RemoteZero's rewards prefer, and how good SAM 2's masks are. Both read test labels; training does not."""

from collections.abc import Sequence
from dataclasses import replace

from georeason.answers import Entity, boxes_of
from georeason.data.examples import Prediction, Record, by_image, write_records
from georeason.data.images import open_image
from georeason.data.masks import encode
from georeason.data.rivals import Candidate, Contest, contests
from georeason.files import write_json
from georeason.pipeline.data import Data
from georeason.pipeline.queries import labelled_test_images
from georeason.pipeline.remotezero import Learner, round_names, starting_model
from georeason.pipeline.runs import Run, run_folder, stage
from georeason.progress import track
from georeason.rewards.verifier import CropReward
from georeason.segmenter import Segmenter
from georeason.settings import Settings

TRUE_BOXES = "true_boxes"


def run_contests(settings: Settings, data: Data) -> Run:
    """Both rewards of true boxes and their rivals, from the first verifier. The tight one only where SAM 2 is used."""
    model, tight = starting_model(settings, data), settings.tight_reward or any(e.mask_rle for e in data.test)
    inputs = model | settings.named("verifier", "verifier_", "zero_padding", "zero_penalty", "zero_free_share")
    inputs |= settings.named("contest_objects", *(("segmenter", "segmenter_") if tight else ()))
    with stage(run_folder(settings, "rewards"), inputs | {"data": data.fingerprint}, settings) as run:
        if not run.finished:
            found = contests(labelled_test_images(settings, data), settings.contest_objects)
            learner = Learner(settings, model)
            write_json(run.folder / "contests.json", _judge(found, learner.reward(learner.verifier(1), tight)))
    return run


def _judge(found: Sequence[Contest], reward: CropReward) -> list[dict[str, object]]:
    """Candidates are judged by image, so that SAM 2 encodes each once."""
    asked = dict[object, list[tuple[Candidate, str]]]()
    for contest in found:
        for candidate in (contest.true, *contest.rivals.values()):
            asked.setdefault(candidate.image, []).append((candidate, contest.category))
    judged = {}
    for group in track(asked.values(), "Judging boxes"):
        boxes, paths, queries = [c.box for c, _ in group], [c.image for c, _ in group], [query for _, query in group]
        for key, parts in zip(group, reward.parts(boxes, paths, queries), strict=True):
            rewards = {"paper": replace(parts, fit=None).total} | ({"tight": parts.total} if reward.fits else {})
            judged[key] = rewards | {"confidence": parts.confidence}
    return [
        {"image": contest.true.image}
        | {name: judged[own, contest.category] for name, own in {"true": contest.true, **contest.rivals}.items()}
        for contest in found
    ]


def run_segmentation(settings: Settings, data: Data, runs: Sequence[Run]) -> Run | None:
    """SAM 2's masks for the test examples that have one: from the true box, and from the first and last run's."""
    examples = [example for example in data.test if example.mask_rle]
    if not examples:
        return None
    names = round_names(runs)
    inputs = settings.named("segmenter", "segmenter_") | {"previous": runs[-1].key}
    with stage(run_folder(settings, "round_masks"), inputs, settings) as run:
        if not run.finished:
            sources: dict[str, Sequence[Record]] = {TRUE_BOXES: data.test}
            sources |= {names[number]: runs[number].predictions() for number in (0, -1)}
            boxes = {(name, r.id): boxes_of(r.entities, "subject") for name, own in sources.items() for r in own}
            segmenter = Segmenter(settings.segmenter, settings.segmenter_side)
            found: dict[str, list[Prediction]] = {name: [] for name in sources}
            for group in track(by_image(examples), "Segmenting"):
                keys = [(name, example.id) for example in group for name in sources if boxes[name, example.id]]
                masks = segmenter.masks(open_image(group[0].image), [boxes[key][0] for key in keys])
                for (name, id_), mask in zip(keys, masks, strict=True):
                    subject = Entity(role="subject", box=boxes[name, id_][0])
                    found[name].append(Prediction(id=id_, entities=[subject], mask_rle=encode(mask)))
            for name, predictions in found.items():
                write_records(run.folder / f"{name}.jsonl", predictions)
    return run
