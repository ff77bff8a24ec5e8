"""`georeason ground`, `ask` and `calibrate`. Whatever can be refused is refused before the model loads."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from georeason.cli.score import add_model_options, named_model
from georeason.support.errors import InputError


def ground(args: argparse.Namespace) -> None:
    from georeason.grounding.jobs import Job
    from georeason.grounding.options import Options
    from georeason.grounding.questions import in_split, query_list, questions

    queries = ([] if args.query is None else [args.query]) + (query_list(args.queries) if args.queries else [])
    listed = questions(args.source, queries, args.picture)
    asked = in_split(args.source, listed, args.split) if args.split else listed
    sources = [path for path in (args.source, args.queries) if path and path.is_file()]
    sources += {question.image for question in listed if question.split != args.split} if args.split else ()
    job = Job(named_model(args), Options.checked(_options(args)), asked, args.out, args.picture, args.force, sources)
    found = 0
    for result in job.results():
        found += bool(result.found)
        if args.json or len(asked) == 1 or not args.out:
            print(result.model_dump_json() if args.json else result, flush=True)
    if args.out and not args.json:
        print(f"Wrote {args.out}: {found:,} of {len(asked):,} found.")


def ask(args: argparse.Namespace) -> None:
    from georeason.data.images import image_size

    model = named_model(args)
    for image in args.images:
        image_size(image)  # refuses a bad one
    with redirect_stdout(sys.stderr):  # of progress
        from georeason.grounding.grounder import Grounder

        result = Grounder(model, **_options(args)).ask(args.images, args.question, args.task)
    print(result.model_dump_json() if args.json else result)


def calibrate(args: argparse.Namespace) -> None:
    from georeason.data.examples import read_examples
    from georeason.grounding import calibration
    from georeason.grounding.jobs import Job
    from georeason.grounding.options import Options
    from georeason.grounding.results import Question
    from georeason.pipeline.named_models import Model
    from georeason.runs.folders import model_run

    examples = [e for e in read_examples(args.examples) if e.split == "val" and not e.unlabelled]
    present = [bool(example.entities) for example in examples]
    if len(set(present)) < 2:
        raise InputError(f"{args.examples} needs val examples both with and without a target. See docs/imagery.md.")
    asked = [
        Question(**e.model_dump(include={"id", "image", "earlier_images", "query", "rendering"})) for e in examples
    ]
    run, options = model_run(args.model), Options.checked(_options(args) | {"threshold": 0})
    results = list(Job(Model(run), options, asked, sources=[args.examples]).results())
    print(*calibration.calibrate(run, options, results, present), sep="\n")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    from georeason.grounding.options import Options

    return {name: value for name, value in vars(args).items() if name in Options.model_fields and value is not None}


def add_commands(commands: Any) -> None:
    asking = commands.add_parser("ground", help="find what a query describes, in your own imagery")
    asking.add_argument("source", type=Path, help="an image, a folder of images, or a .jsonl or .csv file of queries")
    asking.add_argument("query", nargs="?")
    calibrating = commands.add_parser("calibrate", help='set a run\'s threshold for "not here", on validation data')
    calibrating.add_argument("examples", type=Path)
    add_model_options(asking)
    calibrating.add_argument("--model", type=Path, required=True, metavar="RUN", help="a run, or an export")
    in_words = commands.add_parser("ask", help="ask for a count, a caption or another answer about an image")
    in_words.add_argument("images", type=Path, nargs="+", metavar="image", help="several are shown in this order")
    in_words.add_argument("question")
    in_words.add_argument("--task", help="one of the six, such as counting; default: from the question's wording")
    in_words.add_argument("--json", action="store_true")
    add_model_options(in_words)
    for command, run in ((asking, ground), (in_words, ask), (calibrating, calibrate)):
        command.add_argument("--budget", type=int, help="search: this many answers vote")
        command.add_argument("--prm", type=Path, metavar="RUN", help="a GeoPRM to weigh the votes")
        command.add_argument("--window", type=int, metavar="PIXELS", help="default: the size of its training images")
        command.add_argument("--bands", type=int, nargs="+", metavar="N", help="a raster's red, green and blue, or one")
        command.set_defaults(run=run)
    asking.add_argument("--queries", type=Path, metavar="FILE", help="one on each line, to ask of every image")
    asking.add_argument("--split", type=str.lower, choices=["train", "val", "test"], help="of a file of queries")
    asking.add_argument("--threshold", type=float, help='the confidence below which the answer is "not here"')
    asking.add_argument("--all", action="store_true", help="give every match in a large scene, not the best alone")
    asking.add_argument("--masks", action="store_true", help="outline each box's object with SAM 2")
    asking.add_argument("--segmenter", help="a SAM 2 model's Hub name or folder")
    asking.add_argument("--out", type=Path, help="a .jsonl or .geojson file; the job then resumes")
    asking.add_argument("--picture", type=Path, help="a .png or .jpg file, or a folder for several")
    asking.add_argument("--json", action="store_true", help="print a prediction for each query")
    asking.add_argument("--force", action="store_true", help="replace --out and --picture")
