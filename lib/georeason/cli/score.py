"""`georeason evaluate` and `georeason score`. Both give the figures of one split, unless asked to pool."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from georeason.pipeline.formats import DETECTION, FRAMES, reader
from georeason.support.errors import InputError

if TYPE_CHECKING:
    from georeason.data.examples import Example, Prediction
    from georeason.evaluation.bootstrap import Estimate

SPLITS = ("train", "val", "test", "all")
MODEL_HELP = "a run, an export, a checkpoint's folder or a Hub name"


def evaluate(args: argparse.Namespace) -> None:
    from georeason.data.examples import images_of, in_split, read_examples, write_records
    from georeason.data.overwrites import image_files, refuse_overwrite
    from georeason.support.files import explaining_a_full_disk, held

    model, examples = named_model(args), read_examples(args.examples)
    in_split(args.examples, examples, args.split)
    if args.out:
        refuse_overwrite([args.out], [args.examples, *model.folders, *image_files(images_of(examples))])
        if args.out.is_dir() or args.out.suffix.lower() not in (".jsonl", ".json"):
            raise InputError(f"--out {args.out} must be a .jsonl file, for the predictions.")
        if args.out.resolve().exists() and not args.force:
            raise InputError(f"{args.out} exists. Choose another --out, or add --force to replace it.")
    with held(args.out, "--out") if args.out else nullcontext(), redirect_stdout(sys.stderr):  # of progress
        from georeason.pipeline import evaluation

        result = evaluation.evaluate(model, args.examples, args.split)
        if args.out:
            with explaining_a_full_disk(args.out):
                write_records(args.out, result.predictions)
    _print_scores(result.examples, result.predictions, result.scores, args.json)


def score(args: argparse.Namespace) -> None:
    from georeason.data.examples import in_split, read_examples, read_predictions
    from georeason.pipeline.scoring import in_pixels, measure_any

    if args.labels:
        _score_matches(args)
        return
    examples, predictions = read_examples(args.examples), read_predictions(args.predictions)
    predicted = {prediction.id for prediction in predictions}
    if unknown := sorted(predicted - {example.id for example in examples}):
        raise InputError(f"{args.predictions}: id {unknown[0]!r} is not in {args.examples}. Give the matching file.")
    split = args.split or _default_split(args.predictions, {e.split for e in examples if e.id in predicted})
    chosen = in_split(args.examples, examples, split)
    predictions = in_pixels(args.predictions, chosen, predictions, args.frame)
    _print_scores(chosen, predictions, measure_any(args.examples, chosen, predictions), args.json)


def _score_matches(args: argparse.Namespace) -> None:
    from georeason.data.examples import read_lines
    from georeason.data.notes import Notes
    from georeason.evaluation.bootstrap import estimates
    from georeason.grounding.results import Result
    from georeason.grounding.scoring import detection_rates

    if args.split or args.frame:
        raise InputError("--labels scores all that `georeason ground` wrote, in pixels. Leave --split and --frame out.")
    results, images = read_lines(args.predictions, Result), reader(args.labels)(args.examples, Notes())
    scores = estimates(detection_rates(results, images, args.examples))
    matches = sum(len(result.matches) for result in results)
    _print(scores, {"n": len(results), "matches": matches}, f"{len(results)} queries, {matches} matches", args.json)


def _default_split(path: Path, predicted: set[str]) -> str:
    if len(predicted) < 2:
        return next(iter(predicted), "test")
    names = " and ".join(sorted(predicted - {"test"}))
    if "test" not in predicted:
        raise InputError(f"{path} has predictions for {names}. Choose one with --split, or pool with --split all.")
    print(f"Scoring the test split. For the predictions of {names}, add --split.", file=sys.stderr)
    return "test"


def _print_scores(
    examples: "Sequence[Example]", predictions: "Sequence[Prediction]", scores: "dict[str, Estimate]", as_json: bool
) -> None:
    splits = sorted({example.split for example in examples})
    missing = len({example.id for example in examples} - {prediction.id for prediction in predictions})
    heading = f"{len(examples)} examples ({', '.join(splits)}), of which {missing} have no prediction"
    _print(scores, {"n": len(examples), "missing": missing, "splits": splits}, heading, as_json)


def _print(scores: "dict[str, Estimate]", counts: dict[str, Any], heading: str, as_json: bool) -> None:
    if as_json:
        values = {name: estimate.value for name, estimate in scores.items()}
        intervals = {name: [estimate.ci_low, estimate.ci_high] for name, estimate in scores.items()}
        print(json.dumps(values | {"intervals": intervals} | counts))
        return
    print(heading)
    for name, estimate in scores.items():
        print(f"{name:26}{estimate.value:6.2f}  (95% interval {estimate.ci_low:.2f} to {estimate.ci_high:.2f})")
    if not scores:
        print("None of them is labelled, so there is nothing to measure.")


def named_model(args: argparse.Namespace) -> Any:
    from georeason.pipeline.named_models import READING, find_model

    return find_model(args.model, **{k: v for k, v in vars(args).items() if k in READING and v is not None})


def add_model_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", required=True, help=MODEL_HELP)
    settings = command.add_argument_group("for a checkpoint or a Hub name (a run has stored its own)")
    settings.add_argument("--image-tokens", type=int, metavar="N", help="the most for one image")
    settings.add_argument("--max-new-tokens", type=int, metavar="N", help="the most for one answer")
    settings.add_argument(
        "--box-frame", type=int, metavar="N", help="coordinates run from 0 to N; default: the family's"
    )
    settings.add_argument("--instruction", metavar="TEXT", help="in place of EAR's")


def add_commands(commands: Any) -> None:
    command = commands.add_parser("evaluate", help="measure a model on examples, as its own run was measured")
    command.add_argument("examples", type=Path)
    add_model_options(command)
    command.add_argument("--split", type=str.lower, choices=SPLITS, default="test", help="default: test")
    command.add_argument("--json", action="store_true")
    command.add_argument("--out", type=Path, help="a .jsonl file for the predictions")
    command.add_argument("--force", action="store_true", help="replace --out")
    command.set_defaults(run=evaluate)

    command = commands.add_parser("score", help="measure predictions against examples")
    command.add_argument("examples", type=Path)
    command.add_argument("predictions", type=Path)
    command.add_argument("--split", type=str.lower, choices=SPLITS, help="default: the one predicted; of several, test")
    command.add_argument(
        "--labels",
        type=str.lower,
        choices=DETECTION,
        metavar="FORMAT",
        help="the first file holds detection labels, such as csv or coco: score every match of `ground --all`",
    )
    command.add_argument("--frame", choices=FRAMES, help="what the predicted boxes are measured in; pixels by default")
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=score)
