"""`make check`: what to confirm about a backbone's real weights before hours of training."""

import gc
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from transformers import TrainerCallback

from georeason.backbones import Backbone, Frame
from georeason.data.answers import after_reasoning, find_boxes, parse_answer
from georeason.data.boxes import iou, remap
from georeason.data.examples import Example
from georeason.data.images import open_image
from georeason.engine import Sampling, Tree, grow, score
from georeason.engine.policy import Policy
from georeason.evaluation.metrics import measure
from georeason.pipeline.data import asked_as_released, prepare_data
from georeason.pipeline.ear import check_examples
from georeason.pipeline.models import describe_model, open_policy
from georeason.pipeline.preflight import preflight
from georeason.pipeline.training import taught_examples
from georeason.rewards import ear_reward
from georeason.runs.folders import Run, run_folder
from georeason.runs.splits import Data
from georeason.runs.stages import Stage
from georeason.settings import Settings, load_settings
from georeason.settings.combined import CheckConfig
from georeason.settings.configs import Machine
from georeason.support.errors import InputError, raise_failures
from georeason.support.files import read_json, write_json
from georeason.train.adapters import new_adapter
from georeason.train.grpo import Groups
from georeason.train.loop import Schedule
from georeason.train.sft import SupervisedTrainer

FINDINGS = "findings.json"
# Far from square and from 1000 px, and with boxes far from the origin, so that no two frames agree on them.
PROBE_SIZE = (700, 420)
PROBES = {"red": (490, 40, 630, 180), "green": (280, 250, 420, 390), "blue": (520, 240, 670, 390)}
COLOUR_QUESTION = "What colour is the square? Answer in one word."
FRAMES = (Frame(None), Frame(1000), Frame(100), Frame(1))
PROBE_TOKENS = 384  # room for a model that thinks first
OVERFIT_EXAMPLES, OVERFIT_STEPS = 8, 200
ENOUGH_FOUND, LEAST_FOUND = 0.9, 0.5  # to stop early, and to pass: shares of the boxes that perfect answers find
LEAST_WRITABLE, LEAST_TAGGED = 50, 50  # percent


class CheckFailed(Exception):
    pass


def check_backbones(backbones: Sequence[str], parameters: dict[str, Any]) -> None:
    """If the profile has no data yet, generated scenes stand in for it."""
    failures = {}
    for settings in [load_settings(**parameters | {"backbone": backbone}) for backbone in backbones]:
        print(f"\n== check ({settings.profile}, {settings.backbone})", flush=True)
        if not (settings.data or settings.generated or settings.download):
            print("Without DATA, generated scenes stand in for your examples.")
            sizes = {"train_examples": 32, "val_examples": 2, "test_examples": 2, "reasoning_share": 1}
            settings = settings.model_copy(update=sizes | {"generated": True, "out": settings.out / "check"})
        try:
            preflight(settings)
            data = prepare_data(settings)
            run_checks(asked_as_released(settings, data), data)
        except (InputError, RuntimeError, FloatingPointError) as error:  # torch's, when memory runs out
            failures[settings.backbone] = str(error)
        gc.collect()
    raise_failures(failures)


def run_checks(settings: Settings, data: Data) -> None:
    """Print each finding, and stop at the first failure. A pass is kept, like any stage."""
    check_examples(settings, data)
    plain = describe_model(settings.model_copy(update={"location_tokens": False}), data)
    models = {"backbone": settings.backbone, "plain": plain, "trained": describe_model(settings, data)}
    stage = Stage(run_folder(settings, "check"), CheckConfig.of(settings, seed=0), partial(_check, data), models, data)
    passed = stage.done
    run = stage.run(settings.model_copy(update={"keep_stale": (), "redo_stale": ("check",)}))  # it takes only minutes
    if passed:
        print("\n".join(f"{name}: {finding}" for name, finding in read_json(run.folder / FINDINGS).items()))


def _check(data: Data, run: Run, config: CheckConfig, _: Machine) -> None:
    models, findings = run.inputs, dict[str, str]()

    def confirm(name: str, check: Callable[..., str], *arguments: Any) -> None:
        try:
            findings[name] = check(*arguments)
        except CheckFailed as failure:
            raise InputError(f"{models['backbone']} fails the check of {name}: {failure}") from None
        print(f"{name}: {findings[name]}", flush=True)

    policy = open_policy(models["plain"], config.folder, config.token_budget)  # refuses a checkpoint that lacks weights
    if config.made_here:
        confirm("weights and frame", lambda: "none is missing; the model was made here, with its own frame")
    else:
        confirm("weights", check_sight, policy.backbone)
        confirm("frame", check_frame, policy.backbone)
    if config.location_tokens:
        del policy  # one model at a time
        policy = open_policy(models["trained"], config.folder, config.token_budget)
    taught = sorted(taught_examples(data.train, config), key=lambda example: not example.entities)[:OVERFIT_EXAMPLES]
    confirm("engine", check_engine, policy, taught[0])
    confirm("lengths", _lengths_finding, policy, config, data)
    confirm("tags", check_tags, policy, taught)
    confirm("rewards", check_rewards, policy, data.train[-OVERFIT_EXAMPLES:], config)
    with tempfile.TemporaryDirectory() as scratch:
        confirm("overfitting", check_overfitting, policy, taught, config, Path(scratch))  # last: it changes the model
    write_json(run.folder / FINDINGS, findings)


def probe(colour: str) -> Image.Image:
    image = Image.new("RGB", PROBE_SIZE, "white")
    image.paste(colour, PROBES[colour])
    return image


@torch.no_grad()
def _probe_replies(backbone: Backbone, question: str) -> Iterator[tuple[str, Any, str]]:
    """Each probe's colour, view, and what the model says after any reasoning."""
    policy, views = Policy(backbone, PROBE_TOKENS, instruction=""), backbone.see([probe(colour) for colour in PROBES])
    questions = [policy.question(question.format(f"the {colour} square")) for colour in PROBES]
    starts = [Tree(policy.prefix, view).root.extend(ids).leaf for view, ids in zip(views, questions, strict=True)]
    replies = map(policy.completion, grow(backbone, starts, Sampling(PROBE_TOKENS)))
    return zip(PROBES, views, map(after_reasoning, replies), strict=True)


def check_sight(backbone: Backbone) -> str:
    """Weights that are all there but in the wrong places cannot name a colour."""
    for colour, _, reply in _probe_replies(backbone, COLOUR_QUESTION):
        if [name for name in PROBES if re.search(rf"\b{name}\b", reply.lower())] != [colour]:
            raise CheckFailed(
                f"asked the colour of a {colour} square, it said {reply[:80]!r}. "
                "Its weights are damaged or wrongly mapped. Download it again, or choose another checkpoint."
            )
    return "none is missing, and it names the colours of three squares"


def check_frame(backbone: Backbone) -> str:
    """Ask for boxes in the family's own way, and see which frame puts them on their targets."""
    if not backbone.pointing_request:
        return "it has learnt none, so there is nothing to confirm"
    replies = _probe_replies(backbone, backbone.pointing_request)
    boxes = [(colour, view, found[-1]) for colour, view, reply in replies if (found := find_boxes(reply))]
    if not boxes:
        return "NOT CONFIRMED: it drew no box. SFT will teach it the declared frame"

    def fit(frame: Frame) -> float:
        canvas = backbone.canvas(PROBE_SIZE)
        return fmean(iou(remap(box, frame.bounds(view.resized), canvas), PROBES[colour]) for colour, view, box in boxes)

    declared, best = backbone.frame, max(FRAMES, key=fit)
    if fit(best) > fit(declared) + 0.2:
        raise CheckFailed(
            f"its boxes are {best} (IoU {fit(best):.2f}), but declared as {declared} (IoU {fit(declared):.2f}). "
            "Correct box_frame, or leave it unset for the family's own."
        )
    verdict = "its boxes are" if fit(declared) > 0.3 else "NOT CONFIRMED: it points poorly in any frame, and"
    return f"{verdict} {declared} (IoU {fit(declared):.2f})"


@torch.no_grad()
def check_engine(policy: Policy, example: Example, tokens: int = 16) -> str:
    """In bf16 a near tie can go either way, so log-probabilities along `generate`'s path are compared."""
    backbone = policy.backbone
    inputs = backbone.process([open_image(example.image)], [policy.prompt(example.query)])
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "suppress_tokens": backbone.masked_tokens.tolist()}
    greedy |= {"eos_token_id": backbone.stop_tokens, "use_cache": True}  # InternVL's configs have neither
    output = backbone.model.generate(
        **inputs, **greedy, max_new_tokens=tokens, output_scores=True, return_dict_in_generate=True
    )
    path = output.sequences[0, inputs["input_ids"].shape[1] :]
    expected = torch.cat(output.scores).float().log_softmax(-1)[range(len(path)), path].cpu()
    [start] = policy.ask([example.model_copy(update={"earlier_images": ()})])
    [scored], [grown] = score(backbone, [start.extend(path.tolist())]), grow(backbone, [start], Sampling(len(path)))
    pairs = enumerate(zip(grown.tokens, path.tolist(), strict=False))
    agree = next((place for place, (ours, theirs) in pairs if ours != theirs), len(path))
    sampled = torch.tensor(grown.logprobs[: agree + 1])  # up to and with a tie
    gap = max((scored.cpu() - expected).abs().mean().item(), (sampled - expected[: len(sampled)]).abs().mean().item())
    if not gap < (1e-3 if backbone.head.weight.dtype == torch.float32 else 0.1):
        raise CheckFailed(
            f"its log-probabilities differ from generate's by {gap:.2g}. Install the pinned transformers."
        )
    return f"log-probabilities are within {gap:.1g} of generate's, and {agree} of {len(path)} greedy tokens agree"


def _lengths_finding(policy: Policy, config: CheckConfig, data: Data) -> str:
    policy.check_lengths(taught_examples(data.train, config), config.sft_max_length, taught=True)
    policy.check_lengths(data.train, config.grpo_max_length, taught=False)
    return f"all {len(data.train)} training examples fit"


def check_tags(policy: Policy, examples: Sequence[Example]) -> str:
    """Perfect answers, from text to tokens and back to what the rewards read. No weight has a say."""
    plain = [example.model_copy(update={"think": "It is there."}) for example in examples]
    for example, answer in zip(plain, policy.targets(plain), strict=True):
        read = parse_answer(completion := policy.completion(answer))
        whole = read.well_tagged and read.parsed and len(read.entities) == len(example.entities)
        if not whole or set(answer.tokens[:-1]) & set(policy.backbone.stop_tokens):
            raise CheckFailed(
                f"a perfect answer would end early, or comes back from its tokenizer as {completion!r}. "
                "Check the tokenizer's files, and the end tokens in generation_config.json."
            )
    spellings = list(policy.backbone.tag_spellings.values())
    respelled = f"; it is asked for {spellings[0]}" if spellings else ""
    return f"perfect answers survive its tokenizer, and earn the whole format reward{respelled}"


def check_rewards(policy: Policy, examples: Sequence[Example], config: CheckConfig) -> str:
    """Whether GRPO has a signal before any SFT. It never fails, since SFT teaches what is missing."""
    starts, sampling = policy.ask(examples), Sampling(policy.max_new_tokens, config.grpo_temperature)
    groups = Groups(config.grpo_generations)(policy.backbone, starts, sampling, range(len(starts)))
    texts = [[policy.completion(sample) for sample in group] for group in groups]
    varied = 0
    for example, start, group in zip(examples, starts, texts, strict=True):
        truth = policy.in_frame(example.entities, start.tree.view)
        varied += len({ear_reward(text, truth).total for text in group}) > 1
    answers = [parse_answer(text) for group in texts for text in group]
    tagged, parsed = sum(answer.well_tagged for answer in answers), sum(answer.parsed for answer in answers)
    counts = f"of {len(answers)} samples before training, {tagged} have the tags and {parsed} parse"
    if not varied:
        return f"NOT CONFIRMED: {counts}, and each group's earn the same. GRPO needs SFT first"
    return f"{counts}; they vary in {varied} of {len(groups)} groups"


class _StopWhen(TrainerCallback):
    def __init__(self, learnt: Callable[[dict[str, float]], bool]) -> None:
        self.learnt = learnt

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        control.should_training_stop |= "eval_mean" in logs and self.learnt(logs)


def check_overfitting(policy: Policy, examples: Sequence[Example], config: CheckConfig, folder: Path) -> str:
    """The whole path, from text to boxes in pixels. It leaves its adapter on the model."""
    perfect = list(map(policy.prediction, examples, policy.targets(examples)))
    if (writable := measure(examples, perfect)["mean"].value) < LEAST_WRITABLE:
        raise CheckFailed(
            f"only {writable:.0f}% of {len(examples)} examples' boxes can be written in its frame; "
            "the others are too small. Check box_frame and image_tokens."
        )
    adapter = new_adapter(policy.backbone, config.lora_rank, config.lora_alpha, trains=config.trains)
    options = config.model_dump(include={"optimizer", "activation_checkpointing"})
    rate = max(config.sft_learning_rate, 1e-4 if config.trains == "all" else 1e-3)
    schedule = Schedule(OVERFIT_STEPS, len(examples), rate, warmup=0.02, validations=OVERFIT_STEPS // 20, **options)

    def validate() -> dict[str, float]:
        predictions = policy.predict(examples)
        tagged = 100 * fmean(parse_answer(prediction.completion).well_tagged for prediction in predictions)
        return {"mean": measure(examples, predictions)["mean"].value, "tagged": tagged}

    def learnt(entry: dict[str, float], share: float = ENOUGH_FOUND) -> bool:
        return entry["eval_mean"] >= share * writable and entry["eval_tagged"] >= LEAST_TAGGED

    trainer = SupervisedTrainer(policy, adapter, examples, schedule, folder, validate)
    trainer.add_callback(_StopWhen(learnt))
    validations = [entry for entry in trainer.fit() if "eval_mean" in entry]
    best = max(validations, key=lambda entry: (learnt(entry, LEAST_FOUND), entry["eval_mean"]))
    finding = (
        f"within {validations[-1]['step']} steps on {len(examples)} examples it finds {best['eval_mean']:.0f}% of "
        f"their boxes, and {best['eval_tagged']:.0f}% of its answers have the tags"
    )
    if learnt(best, LEAST_FOUND):
        return finding
    if best["eval_mean"] >= LEAST_FOUND * writable:
        raise CheckFailed(
            f"{finding}. LoRA cannot teach it a tag whose token it has never learnt. Choose another model."
        )
    raise CheckFailed(f"{finding}. Check max_new_tokens, lora_rank and sft_learning_rate.")
