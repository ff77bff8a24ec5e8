"""The `georeason` command. Each subcommand imports what it needs, so the light ones start without torch."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from georeason.errors import InputError


def data(args: argparse.Namespace) -> None:
    from georeason.data.builder import build_examples
    from georeason.data.examples import write_records
    from georeason.data.readers.nwpu import read_nwpu

    if args.out.exists() and not args.force:
        raise InputError(f"{args.out} exists. Choose another --out, or add --force to replace it.")
    if args.chips < 0 or not 0 <= args.reasoning_share <= 1:
        raise InputError("--chips must be 0 or more, and --reasoning-share from 0 to 1.")
    images = read_nwpu(args.path)
    folder = args.out.with_name(f"{args.out.stem}-chips")
    examples = build_examples(images, folder, args.chips, reasoning_share=args.reasoning_share)
    if not examples:
        raise InputError(f"No image in {args.path} has objects in an unambiguous relation. Try --chips 4.")
    write_records(args.out, examples)
    counts = ", ".join(f"{count} {split}" for split, count in sorted(Counter(e.split for e in examples).items()))
    used = len({example.source for example in examples})
    print(f"Wrote {args.out}: {counts}, from {used} of {len(images)} images. The rest hold no unambiguous relation.")


def score(args: argparse.Namespace) -> None:
    from georeason.data.examples import read_examples, read_predictions
    from georeason.metrics import measure

    examples, predictions = read_examples(args.examples), read_predictions(args.predictions)
    predicted = {prediction.id for prediction in predictions}
    if unknown := sorted(predicted - {example.id for example in examples}):
        raise InputError(f"{args.predictions}: id {unknown[0]!r} is not in {args.examples}. Give the matching file.")
    splits = {args.split} if args.split else {e.split for e in examples if e.id in predicted} or {"test"}
    chosen = [example for example in examples if example.split in splits]
    if not chosen:
        raise InputError(f"{args.examples} has no {'/'.join(splits)} examples. Choose another --split.")
    scores, missing = measure(chosen, predictions), sum(example.id not in predicted for example in chosen)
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
        print(f"{name:14}{estimate.value:6.2f}  (95% interval {estimate.ci_low:.2f} to {estimate.ci_high:.2f})")


def reproduce(args: argparse.Namespace) -> None:
    from georeason.pipeline.notebooks import reproduce_table2
    from georeason.settings import backbone_names, load_settings

    parameters = {}
    for setting in args.settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"Setting {setting!r} must have the form name=value.")
        parameters[name] = str(Path(value).expanduser().resolve()) if name in ("data", "out") and value else value
    backbones = args.backbones.split() or [parameters.get("backbone", "")]
    if backbones == ["all"]:
        backbones = [name for name in backbone_names() if load_settings(backbone=name).reported_as]
    reproduce_table2(backbones, parameters)


def bench(args: argparse.Namespace) -> None:
    from georeason.bench.grpo_step import benchmark

    print(benchmark(args.out / "bench", args.steps).to_markdown(index=False, floatfmt=".2f"))


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="georeason", description="Models that reason over aerial images.")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("data", help="write multi-entity examples from a detection data set")
    command.add_argument("format", choices=["nwpu"], type=str.lower)
    command.add_argument("path", type=Path, help="the data set's folder")
    command.add_argument("--out", type=Path, default=Path("examples.jsonl"))
    command.add_argument("--chips", type=int, default=0, help="cut up to this many chips from each image")
    command.add_argument("--reasoning-share", type=float, default=0.2, help="of the training examples")
    command.add_argument("--force", action="store_true", help="replace the output file")
    command.set_defaults(run=data)

    command = commands.add_parser("score", help="measure predictions against examples")
    command.add_argument("examples", type=Path)
    command.add_argument("predictions", type=Path)
    command.add_argument("--split", choices=["train", "val", "test"], help="default: those with a prediction")
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=score)

    command = commands.add_parser("reproduce", help="run a table's notebooks through papermill")
    command.add_argument("table", choices=["table2"])
    command.add_argument("settings", nargs="*", metavar="name=value", help="see docs/settings.md")
    command.add_argument("--backbones", default="", help="names separated by spaces, or 'all'")
    command.set_defaults(run=reproduce)

    command = commands.add_parser("bench", help="time a GRPO step beside TRL")
    command.add_argument("--out", type=Path, default=Path("outputs"))
    command.add_argument(
        "--steps", type=int, choices=range(1, 101), metavar="N", default=2, help="after one to warm up"
    )
    command.set_defaults(run=bench)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        args.run(args)
    except (InputError, OSError) as error:
        print(f"georeason: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
