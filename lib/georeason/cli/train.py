"""`georeason train`: `train_sft` or `train_rl`, from the command line."""

import argparse
from pathlib import Path
from typing import Any

from georeason.cli.runs import parameters_of
from georeason.cli.score import MODEL_HELP
from georeason.support.errors import InputError


def train(args: argparse.Namespace) -> None:
    from georeason.grounding.questions import query_list, unlabelled_examples

    settings = parameters_of(args.settings)
    if args.prm and args.method != "tree-grpo":
        raise InputError("--prm is Tree-GRPO's reward model. Add --method tree-grpo, or leave it out.")
    if (args.window or args.imitate) and args.method != "remotezero":
        raise InputError("--window and --imitate are RemoteZero's. Add --method remotezero, or leave them out.")
    examples = args.examples
    if args.queries or examples.suffix.lower() not in (".jsonl", ".json"):
        examples = unlabelled_examples(examples, query_list(args.queries) if args.queries else ())

    from georeason.pipeline.api import train_rl, train_sft

    if args.method == "sft":
        run = train_sft(args.model, examples, args.out, **settings)
    elif args.method == "remotezero":
        from georeason.cli.remotezero import train_without_labels

        run = train_without_labels(args, examples, _method(args, settings), settings)
    else:
        method = _method(args, settings)
        run = train_rl(args.model, examples, method, args.out, **settings)
    print(f"Wrote {run.folder}. Give it as --model to `georeason evaluate`, `ground`, `ask` or `train`.")


def _method(args: argparse.Namespace, settings: dict[str, str]) -> Any:
    """It takes its own settings out of `settings`."""
    from georeason.ear.method import ear_method
    from georeason.geosolver.method import tree_grpo_method
    from georeason.remotezero.method import remotezero_method
    from georeason.settings.geosolver import TreeMethodConfig
    from georeason.settings.loading import validated
    from georeason.settings.remotezero import ZeroMethodConfig
    from georeason.settings.rl import EarMethodConfig

    def taken(config: Any) -> Any:
        names = config.model_fields.keys() & settings.keys() - {"grpo_temperature"}
        return validated(config, {name: settings.pop(name) for name in names})

    if args.method == "tree-grpo":
        return tree_grpo_method(taken(TreeMethodConfig), args.prm)
    return ear_method(taken(EarMethodConfig)) if args.method == "ear" else remotezero_method(taken(ZeroMethodConfig))


def add_commands(commands: Any) -> None:
    command = commands.add_parser("train", help="fine-tune a model on examples, by SFT or RL")
    command.add_argument("examples", type=Path, help="an examples file; for RemoteZero, also a folder of images")
    command.add_argument("settings", nargs="*", metavar="name=value", help="see docs/settings.md")
    command.add_argument("--model", required=True, help=MODEL_HELP)
    command.add_argument("--out", type=Path, required=True, help="the run's folder; the same command resumes it")
    command.add_argument("--method", type=str.lower, choices=["sft", "ear", "remotezero", "tree-grpo"], default="sft")
    command.add_argument("--queries", type=Path, metavar="FILE", help="one on each line, to ask of every image")
    command.add_argument("--window", type=int, metavar="PIXELS", help="RemoteZero: cut large scenes into windows")
    command.add_argument("--imitate", action="store_true", help="RemoteZero: SFT on the best samples, and no GRPO")
    command.add_argument("--prm", type=Path, metavar="RUN", help="a GeoPRM, for Tree-GRPO's drop penalty")
    command.set_defaults(run=train)
