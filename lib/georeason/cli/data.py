"""`georeason data` and `georeason export`."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from georeason.errors import InputError

DETECTION = ("nwpu", "voc", "coco", "dota", "yolo", "csv", "geojson")
GROUNDING = ("rsvg-hr", "dior-rsvg", "opt-rsvg")
MASKED = ("earthreason", "rrsis-d")
PROBLEMS = ("vrsbench", "classes", "captions")
GENERATED = "scenes"
CHATS = ("messages", "ms-swift", "llama-factory")  # one format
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
    if not (0 <= args.absent_share <= 0.5 and 1 <= args.tiles <= 64 and args.scenes > 0):
        raise InputError("--absent-share must be from 0 to 0.5, --tiles from 1 to 64, and --scenes 1 or more.")
    if args.absent_share and (args.tasks or args.format not in (*DETECTION, GENERATED)):
        raise InputError("--absent-share needs detection labels or scenes, and does not go with --tasks. Leave it out.")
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
    from georeason.data.wide_scenes import generate_wide_scenes
    from georeason.tasks import readers as problems
    from georeason.tasks.sets import build_problems

    if args.format == GENERATED:
        sizes: Any = {"val": args.scenes, "test": args.scenes}
        return generate_wide_scenes(args.out.with_name(f"{args.out.stem}-images"), sizes, args.tiles, args.absent_share)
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
    return build_examples(
        images, folder, args.chips, reasoning_share=args.reasoning_share, absent_share=args.absent_share
    )


def export(args: argparse.Namespace) -> None:
    from georeason.answers import INSTRUCTION
    from georeason.data.chat import write_chats
    from georeason.data.examples import read_examples
    from georeason.pipeline.runs import model_run

    if any(args.out.glob("*")) and not args.force:
        raise InputError(f"{args.out} is not empty. Choose another --out, or add --force to write into it.")
    if args.source.is_dir():
        run = model_run(args.source)
        from georeason.sharing import export_model

        written = [export_model(run, args.out, args.dtype)]
    else:
        written = list(write_chats(args.out, read_examples(args.source), INSTRUCTION, args.frame))
    print("Wrote", ", ".join(map(str, written)))


def add_commands(commands: Any) -> None:
    command = commands.add_parser("data", help="write examples from a data set")
    command.add_argument(
        "format", choices=[*DETECTION, *GROUNDING, *MASKED, *PROBLEMS, *CHATS, GENERATED], type=str.lower
    )
    command.add_argument("path", type=Path, nargs="?", help="its folder or file; nwpu is fetched without one")
    command.add_argument("--out", type=Path, default=Path("examples.jsonl"))
    command.add_argument("--chips", type=int, default=0, help="cut up to this many chips from each image")
    command.add_argument("--tasks", action="store_true", help="write GeoSolver's six tasks, from labels or chats")
    command.add_argument("--reasoning-share", type=float, default=0.2, help="of the training examples")
    command.add_argument("--absent-share", type=float, default=0, help="of the examples, which get no target")
    command.add_argument("--tiles", type=int, default=6, help="across each generated scene")
    command.add_argument("--scenes", type=int, default=100, help="to generate for validation, and again for test")
    command.add_argument("--force", action="store_true", help="replace the output file")
    command.add_argument("--frame", choices=FRAMES, help="what the boxes in a messages file are measured in")
    command.set_defaults(run=data)

    command = commands.add_parser("export", help="write a run as a merged checkpoint, or examples as ms-swift's JSON")
    command.add_argument("source", type=Path, help="a run's folder, or an examples file")
    command.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights")
    command.add_argument("--out", type=Path, required=True, help="a folder")
    command.add_argument("--frame", choices=FRAMES, default="pixels", help="what to measure the boxes in")
    command.add_argument("--force", action="store_true", help="replace files in the folder")
    command.set_defaults(run=export)
