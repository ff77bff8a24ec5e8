"""The `georeason` command. Each subcommand imports what it needs, so the light ones start without torch."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from georeason.errors import InputError

DETECTION = ("nwpu", "voc", "coco", "dota", "yolo", "csv")
GROUNDING = ("rsvg-hr", "dior-rsvg", "opt-rsvg")
MASKED = ("earthreason", "rrsis-d")
PROBLEMS = ("vrsbench", "classes", "captions")
CHATS = ("messages", "ms-swift", "llama-factory")  # one format
TABLES = ("table2", "table3", "table4", "remotezero", "geosolver")
FRAMES = ("pixels", "1000", "100", "1")


def data(args: argparse.Namespace) -> None:
    from georeason.data.examples import overlap, write_records
    from georeason.data.notes import Notes
    from georeason.table_files import write_notes

    account = args.out.with_name(f"{args.out.stem}-notes.csv")
    for path in (args.out, account):
        if path.exists() and not args.force:
            raise InputError(f"{path} exists. Choose another --out, or add --force to replace it.")
    if args.chips < 0 or not 0 <= args.reasoning_share <= 1:
        raise InputError("--chips must be 0 or more, and --reasoning-share from 0 to 1.")
    notes = Notes()
    examples = _read_examples(args, notes)
    write_notes(notes, account)
    if not examples:
        cause = (
            "no objects in an unambiguous relation. Try --chips 4" if args.format in DETECTION else "no usable example"
        )
        raise InputError(f"{args.path} holds {cause}.")
    write_records(args.out, examples)
    counts = ", ".join(f"{count:,} {split}" for split, count in sorted(Counter(e.split for e in examples).items()))
    print(
        f"Wrote {args.out}: {counts}, from {len({example.scene for example in examples}):,} images. {overlap(examples)}"
    )
    if missing := sorted(image for image in {example.image for example in examples} if not image.is_file()):
        print(f"{len(missing):,} of the images are not there yet, such as {missing[0]}. Training needs them.")


def _read_examples(args: argparse.Namespace, notes: Any) -> list[Any]:
    from georeason.data import readers
    from georeason.data.builder import build_examples
    from georeason.data.chat import read_multi_entity
    from georeason.data.readers.nwpu import fetch_nwpu
    from georeason.tasks import readers as problems
    from georeason.tasks.sets import build_problems

    if not args.path and args.format != "nwpu":
        where = readers.rsvg.WHERE | readers.masked.WHERE | problems.WHERE
        raise InputError(f"Give the path of the data set. {where.get(args.format, '')}")
    args.path = args.path or fetch_nwpu()
    if args.format in CHATS:
        return [*(problems.read_reasoned if args.tasks else read_multi_entity)(args.path, notes, args.frame)]
    ready: dict[str, Any] = {**readers.GROUNDING, **readers.MASKED, **problems.READERS}
    if args.format in ready:
        return ready[args.format](args.path, notes)
    images = readers.DETECTION[args.format](args.path, notes)
    print(f"Read {len(images):,} images and {sum(len(image.labels) for image in images):,} boxes.")
    folder = args.out.with_name(f"{args.out.stem}-chips")
    if args.tasks:
        return build_problems(images, folder, args.chips)
    return build_examples(images, folder, args.chips, reasoning_share=args.reasoning_share)


def export(args: argparse.Namespace) -> None:
    from georeason.answers import INSTRUCTION
    from georeason.data.chat import write_chats
    from georeason.data.examples import read_examples

    if any(args.out.glob("*")) and not args.force:
        raise InputError(f"{args.out} is not empty. Choose another --out, or add --force to write into it.")
    print("Wrote", ", ".join(map(str, write_chats(args.out, read_examples(args.examples), INSTRUCTION, args.frame))))


def score(args: argparse.Namespace) -> None:
    from georeason.data.examples import read_examples, read_predictions

    examples, predictions = read_examples(args.examples), read_predictions(args.predictions)
    predicted = {prediction.id for prediction in predictions}
    if unknown := sorted(predicted - {example.id for example in examples}):
        raise InputError(f"{args.predictions}: id {unknown[0]!r} is not in {args.examples}. Give the matching file.")
    splits = {args.split} if args.split else {e.split for e in examples if e.id in predicted} or {"test"}
    chosen = [example for example in examples if example.split in splits]
    if not chosen:
        raise InputError(f"{args.examples} has no {'/'.join(splits)} examples. Choose another --split.")
    scores, missing = _measure(args.examples, chosen, predictions), sum(e.id not in predicted for e in chosen)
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


def _measure(path: Path, examples: Sequence[Any], predictions: Sequence[Any]) -> dict[str, Any]:
    """Each kind of example has its own metrics."""
    from georeason.metrics import grounding_tally, measure

    tasks = {example.task for example in examples}
    if tasks <= {"multi_entity", "grounding"}:
        own = measure(examples, predictions, grounding_tally) if "grounding" in tasks else {}
        return measure(examples, predictions) | own
    from georeason.tasks.problems import read_problems
    from georeason.tasks.scores import metric_name, task_rates

    chosen = {example.id for example in examples}
    rates = task_rates([problem for problem in read_problems(path) if problem.id in chosen], predictions)
    return {f"{task}_{metric_name(task)}": own.estimate for task, own in rates.items()}


def reproduce(args: argparse.Namespace) -> None:
    from georeason.pipeline import sweep

    backbones, parameters = _plan(args)
    seeds = parameters.get("seed", "").split() or [""]
    for table in TABLES if args.table == "all" else [args.table]:
        (sweep.reproduce_method if table in sweep.METHODS else sweep.reproduce)(table, backbones, seeds, parameters)


def check(args: argparse.Namespace) -> None:
    from georeason.pipeline.checks import check_backbones

    check_backbones(*_plan(args))


def _plan(args: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The backbones, and the other settings."""
    from georeason.settings import backbone_names, load_settings

    parameters = {}
    for setting in args.settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"Setting {setting!r} must have the form name=value.")
        parameters[name] = str(Path(value).expanduser().resolve()) if name in ("data", "out") and value else value
    names = (
        [args.backbones]
        if Path(args.backbones).is_absolute() and Path(args.backbones).is_dir()
        else args.backbones.split()
    )
    if names == ["all"]:
        names = [name for name in backbone_names() if load_settings("paper", backbone=name).reported_as]
    return names or [parameters.get("backbone", "")], parameters


def bench(args: argparse.Namespace) -> None:
    from georeason.bench.harness import benchmark

    print(benchmark(args.out / "bench", args.steps, args.cases.split()).to_markdown(index=False, floatfmt=".2f"))


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="georeason", description="Models that reason over aerial images.")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("data", help="write examples from a data set")
    command.add_argument("format", choices=[*DETECTION, *GROUNDING, *MASKED, *PROBLEMS, *CHATS], type=str.lower)
    command.add_argument("path", type=Path, nargs="?", help="its folder or file; nwpu is fetched without one")
    command.add_argument("--out", type=Path, default=Path("examples.jsonl"))
    command.add_argument("--chips", type=int, default=0, help="cut up to this many chips from each image")
    command.add_argument("--tasks", action="store_true", help="write GeoSolver's six tasks, from labels or chats")
    command.add_argument("--reasoning-share", type=float, default=0.2, help="of the training examples")
    command.add_argument("--force", action="store_true", help="replace the output file")
    command.add_argument("--frame", choices=FRAMES, help="what the boxes in a messages file are measured in")
    command.set_defaults(run=data)

    command = commands.add_parser("export", help="write examples as the messages JSON of ms-swift and LLaMA-Factory")
    command.add_argument("examples", type=Path)
    command.add_argument("--out", type=Path, required=True, help="a folder; it gets a file for each split")
    command.add_argument("--frame", choices=FRAMES, default="pixels", help="what to measure the boxes in")
    command.add_argument("--force", action="store_true", help="replace files in the folder")
    command.set_defaults(run=export)

    command = commands.add_parser("score", help="measure predictions against examples")
    command.add_argument("examples", type=Path)
    command.add_argument("predictions", type=Path)
    command.add_argument("--split", choices=["train", "val", "test"], help="default: those with a prediction")
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=score)

    sweep = commands.add_parser("reproduce", help="run a table's notebooks through papermill")
    sweep.add_argument("table", choices=[*TABLES, "all"])
    checking = commands.add_parser("check", help="confirm in minutes that a backbone's weights will train")
    for command, run in ((sweep, reproduce), (checking, check)):
        command.add_argument("settings", nargs="*", metavar="name=value", help="see docs/settings.md")
        command.add_argument("--backbones", default="", help="names separated by spaces, or 'all'")
        command.set_defaults(run=run)

    command = commands.add_parser("bench", help="time training and search beside TRL and transformers")
    command.add_argument("--cases", default="", help="names separated by spaces; all by default")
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
