"""`georeason score`."""

import argparse
import json
from pathlib import Path
from typing import Any

from georeason.cli.data import FRAMES
from georeason.errors import InputError


def score(args: argparse.Namespace) -> None:
    from georeason.data.examples import read_examples, read_predictions
    from georeason.prediction_frames import in_pixels
    from georeason.scoring import measure_any

    examples, predictions = read_examples(args.examples), read_predictions(args.predictions)
    predicted = {prediction.id for prediction in predictions}
    if unknown := sorted(predicted - {example.id for example in examples}):
        raise InputError(f"{args.predictions}: id {unknown[0]!r} is not in {args.examples}. Give the matching file.")
    splits = {args.split} if args.split else {e.split for e in examples if e.id in predicted} or {"test"}
    chosen = [example for example in examples if example.split in splits]
    if not chosen:
        raise InputError(f"{args.examples} has no {'/'.join(splits)} examples. Choose another --split.")
    predictions = in_pixels(args.predictions, chosen, predictions, args.frame)
    scores, missing = measure_any(args.examples, chosen, predictions), sum(e.id not in predicted for e in chosen)
    if args.json:
        values = {name: estimate.value for name, estimate in scores.items()}
        intervals = {name: [estimate.ci_low, estimate.ci_high] for name, estimate in scores.items()}
        print(
            json.dumps(
                values | {"intervals": intervals, "n": len(chosen), "missing": missing, "splits": sorted(splits)}
            )
        )
        return
    print(f"{len(chosen)} examples ({', '.join(sorted(splits))}), of which {missing} have no prediction")
    for name, estimate in scores.items():
        print(f"{name:26}{estimate.value:6.2f}  (95% interval {estimate.ci_low:.2f} to {estimate.ci_high:.2f})")


def add_commands(commands: Any) -> None:
    command = commands.add_parser("score", help="measure predictions against examples")
    command.add_argument("examples", type=Path)
    command.add_argument("predictions", type=Path)
    command.add_argument("--split", choices=["train", "val", "test"], help="default: those with a prediction")
    command.add_argument("--frame", choices=FRAMES, help="what the predicted boxes are measured in; pixels by default")
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=score)
