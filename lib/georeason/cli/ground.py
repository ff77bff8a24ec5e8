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
    """First a search's rule, since the threshold depends on it."""
    from georeason.data.examples import read_examples
    from georeason.grounding import calibration
    from georeason.grounding.jobs import Job
    from georeason.grounding.options import Options
    from georeason.grounding.results import Question
    from georeason.pipeline.named_models import Model
    from georeason.runs.folders import model_run

    val, options = [e for e in read_examples(args.examples) if e.split == "val"], Options.checked(_options(args))
    examples = [e for e in val if not e.unlabelled]
    present = [bool(example.entities) for example in examples]
    choosing = options.budget > 1 and not options.rule
    if len(set(present)) < 2 and not choosing:
        raise InputError(f"{args.examples} needs val examples both with and without a target. See docs/imagery.md.")
    run, options = model_run(args.model), options.model_copy(update={"threshold": 0})

    def answers(asked: list[Question], options: Options) -> list[Any]:
        return list(Job(Model(run), options, asked, sources=[args.examples]).results())

    if choosing:
        from georeason.grounding.search import choose_rules

        print(*choose_rules(run, options, args.examples, val, answers), sep="\n")
    if len(set(present)) > 1:
        fields = {"id", "image", "earlier_images", "query", "rendering"}
        asked = [Question(**example.model_dump(include=fields)) for example in examples]
        print(*calibration.calibrate(run, options, answers(asked, options), present), sep="\n")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    from georeason.grounding.options import Options

    return {name: value for name, value in vars(args).items() if name in Options.model_fields and value is not None}


def add_commands(commands: Any) -> None:
    asking = commands.add_parser("ground", help="find what a query describes, in your own imagery")
    asking.add_argument("source", type=Path, help="an image, a folder of images, or a .jsonl or .csv file of queries")
    asking.add_argument("query", nargs="?")
    calibrating = commands.add_parser("calibrate", help='choose a search\'s rule, and the threshold for "not here"')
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
        command.add_argument("--budget", type=int, help="search: a rule chooses among this many answers")
        command.add_argument("--rule", help="such as second_look_mended; default: the validated one, or else greedy")
        command.add_argument("--prm", type=Path, metavar="RUN", help="a second look or a GeoPRM, to judge the answers")
        command.add_argument("--window", type=int, metavar="PIXELS", help="default: the size of its training images")
        command.add_argument("--bands", type=int, nargs="+", metavar="N", help="a raster's red, green and blue, or one")
        command.set_defaults(run=run)
    asking.add_argument("--queries", type=Path, metavar="FILE", help="one on each line, to ask of every image")
    asking.add_argument("--split", type=str.lower, choices=["train", "val", "test"], help="of a file of queries")
    asking.add_argument("--threshold", type=float, help='the confidence below which the answer is "not here"')
    asking.add_argument("--all", action="store_true", help="give every match in a large scene, not the best alone")
    asking.add_argument("--verifier", help="with --all: a CLIP or SigLIP model, to find every object of a kind")
    asking.add_argument("--verifier-side", type=int, metavar="PIXELS", help="of its crops; default: its own")
    asking.add_argument("--masks", action="store_true", help="outline each box's object with SAM 2")
    asking.add_argument("--segmenter", help="a SAM 2 model's Hub name or folder")
    asking.add_argument("--out", type=Path, help="a .jsonl or .geojson file; the job then resumes")
    asking.add_argument("--picture", type=Path, help="a .png or .jpg file, or a folder for several")
    asking.add_argument("--json", action="store_true", help="print a prediction for each query")
    asking.add_argument("--force", action="store_true", help="replace --out and --picture")
