"""`georeason data` and `georeason export`."""

import argparse
from pathlib import Path
from typing import Any

from georeason.pipeline.formats import FORMATS, FRAMES
from georeason.support.errors import InputError


def data(args: argparse.Namespace) -> None:
    from georeason.pipeline.conversion import make_examples

    make_examples(**{name: value for name, value in vars(args).items() if name != "run" and value is not None})


def export(args: argparse.Namespace) -> None:
    from georeason.data.answers import INSTRUCTION
    from georeason.data.chat import INDEX, write_chats
    from georeason.data.examples import images_of, read_examples, rendered, rendering_of
    from georeason.data.overwrites import refuse_overwrite
    from georeason.runs.folders import model_run

    if args.source.is_dir():
        run = model_run(args.source)
        from georeason.pipeline.sharing import export_model

        written = [export_model(run, args.out, args.dtype, force=args.force)]
    else:
        examples = read_examples(args.source)
        names = {INDEX, *(f"{example.split}.jsonl" for example in examples)}
        refuse_overwrite([args.out / name for name in names], [args.source, *images_of(examples)])
        if any(args.out.glob("*")) and not args.force:
            raise InputError(f"{args.out} is not empty. Choose another --out, or add --force to write into it.")
        shown = rendered(examples, rendering_of(examples), args.out / "images")
        written = list(write_chats(args.out, shown, INSTRUCTION, args.frame))
    print("Wrote", ", ".join(map(str, written)))


def add_commands(commands: Any) -> None:
    command = commands.add_parser("data", help="write examples from a data set")
    command.add_argument("format", choices=FORMATS, type=str.lower, metavar="FORMAT", help=", ".join(FORMATS))
    command.add_argument("path", type=Path, nargs="?", help="its folder, file or archive; a released set needs none")
    command.add_argument("--out", type=Path, default=Path("examples.jsonl"))
    command.add_argument("--images", type=Path, metavar="FOLDER", help="where the images are, if not by the labels")
    command.add_argument("--class-property", default="", metavar="NAME", help="the column or property of the class")
    command.add_argument("--class-name", default="", metavar="NAME", help="the class of every object")
    command.add_argument(
        "--names", nargs="+", action="extend", default=[], metavar="OLD=NEW", help="what to call classes, or a file"
    )
    command.add_argument("--ignore-sizes", action="store_true", help="if the labels state wrong image sizes")
    command.add_argument(
        "--split",
        choices=["test", "val", "new"],
        type=str.lower,
        help="put all examples in one split, or make new splits in place of the set's own",
    )
    command.add_argument("--bands", type=int, nargs="+", metavar="N", help="of rasters: one, or R G B")
    command.add_argument("--nodata", type=float, metavar="VALUE", help="a fill value that rasters do not declare")
    command.add_argument("--chips", type=int, help="cut up to this many chips from each image")
    command.add_argument("--plain", action="store_true", help='ask for "the ship", and not by a relation')
    command.add_argument("--tasks", action="store_true", help="write GeoSolver's six tasks, from labels or chats")
    command.add_argument("--reasoning-share", type=float, help="of the training examples; default: 0.2")
    command.add_argument("--absent-share", type=float, help="of the examples, which get no target")
    command.add_argument("--subset", type=int, metavar="N", help="keep a seeded subset of N of Geo-CoT380k's traces")
    command.add_argument("--tiles", type=int, help="across each generated scene; default: 6")
    command.add_argument("--scenes", type=int, help="to generate for validation, and again for test; default: 100")
    command.add_argument("--force", action="store_true", help="replace the output file")
    command.add_argument("--frame", choices=FRAMES, help="what the boxes in a messages file are measured in")
    command.set_defaults(run=data)

    command = commands.add_parser("export", help="write a run as a merged checkpoint, or examples as ms-swift's JSON")
    command.add_argument("source", type=Path, help="a run's folder, or an examples file")
    command.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the weights")
    command.add_argument("--out", type=Path, required=True, help="a folder")
    command.add_argument(
        "--frame", choices=FRAMES, help="write boxes as text in this frame; by default they are ms-swift's <bbox>"
    )
    command.add_argument("--force", action="store_true", help="replace files in the folder")
    command.set_defaults(run=export)
