"""What the Makefile calls, `georeason init`, which writes it, and `georeason compare`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from georeason.support.errors import InputError

TABLES = ("table2", "table3", "table4", "remotezero", "geosolver")


def reproduce(args: argparse.Namespace) -> None:
    from georeason.pipeline import parallel_sweep, sweep
    from georeason.settings.sweeps import read_sweep

    backbones, parameters = _plan(args)
    seeds = parameters.get("seed", "").split() or [""]
    swept = {name: [_value(name, value) for value in values] for name, values in read_sweep(args.sweep).items()}
    if args.table != "all":
        sweep.reproduce(args.table, backbones, seeds, parameters, swept)
    elif swept:
        raise InputError("A sweep compares the runs of one method. Choose its table, such as reproduce-table2.")
    else:
        parallel_sweep.reproduce_all(TABLES, backbones, seeds, parameters)


def compare(args: argparse.Namespace) -> None:
    from georeason.pipeline import comparison

    print(compared := comparison.compare(*args.runs, metrics=args.metrics.replace(",", " ").split()))
    compared.save(args.out)
    print(f"Wrote the table and the plot as {args.out / 'comparison'}.csv, .md, .tex, .png and .pdf.")


def notebook(args: argparse.Namespace) -> None:
    from georeason.pipeline.notebooks import execute
    from georeason.settings import load_settings, project_root

    if args.name not in (names := sorted(path.stem for path in project_root().glob("notebooks/*.ipynb"))):
        raise InputError(f"There is no notebook {args.name!r}. Choose one of: {', '.join(names)}.")
    parameters: dict[str, Any] = parameters_of(args.settings)
    execute(args.name, parameters, load_settings(**parameters))


def init(args: argparse.Namespace) -> None:
    from georeason.pipeline.project import write_project

    write_project(args.folder)
    print(f"Wrote the notebooks, params and Makefile. In {args.folder}, run: make reproduce-table2")


def check(args: argparse.Namespace) -> None:
    from georeason.pipeline.checks import check_backbones

    check_backbones(*_plan(args))


def parameters_of(settings: Sequence[str]) -> dict[str, str]:
    parameters = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"Setting {setting!r} must have the form name=value.")
        parameters[name] = _value(name, value)
    return parameters


def _value(name: str, value: str) -> str:
    return str(Path(value).expanduser().resolve()) if name in ("data", "out") and value else value


def _plan(args: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The backbones, and the other settings."""
    from georeason.settings import backbone_names, load_settings

    parameters = parameters_of(args.settings)
    is_folder = Path(args.backbones).is_absolute() and Path(args.backbones).is_dir()  # its name may have spaces
    names = [args.backbones] if is_folder else args.backbones.split()
    if names == ["all"]:
        names = [name for name in backbone_names() if load_settings("paper", backbone=name).reported_as]
    return names or [parameters.get("backbone", "")], parameters


def bench(args: argparse.Namespace) -> None:
    from georeason.bench.gpu import check_gpu
    from georeason.bench.harness import benchmark
    from georeason.bench.interfaces import interfaces
    from georeason.bench.scaling import scaling

    folder = args.out / "bench"
    if args.counts:
        from georeason.bench.counts import counts  # it reads the compiler's private modules, which change

        table = counts(folder)
    elif args.interfaces:
        table = interfaces(folder)
    elif args.gpu or args.scaling:
        table = check_gpu(folder, args.parts.split(), args.rehearse) if args.gpu else scaling(folder, args.steps)
    else:
        table = benchmark(folder, args.steps, args.cases.split(), Path(args.images) if args.images else None)
    print(table.to_markdown(index=False, floatfmt=".2f"))


def add_commands(commands: Any) -> None:
    sweep = commands.add_parser("reproduce", help="run a table's notebooks through papermill")
    sweep.add_argument("table", choices=[*TABLES, "all"])
    sweep.add_argument("--sweep", default="", metavar="name=a,b", help="run each value, and compare the runs")
    checking = commands.add_parser("check", help="confirm in minutes that a backbone's weights will train")
    for command, run in ((sweep, reproduce), (checking, check)):
        command.add_argument("settings", nargs="*", metavar="name=value", help="see docs/settings.md")
        command.add_argument("--backbones", default="", help="names separated by spaces, or 'all'")
        command.set_defaults(run=run)

    command = commands.add_parser("compare", help="what differs between runs, their scores, and paired intervals")
    command.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the others are set against the first")
    command.add_argument("--metrics", default="", metavar="a,b", help="in place of the usual ones")
    command.add_argument("--out", type=Path, default=Path("comparison"), help="a folder for the table and the plot")
    command.set_defaults(run=compare)

    command = commands.add_parser("notebook", help="run one notebook; also under `accelerate launch`")
    command.add_argument("name", help="such as 03_ear_grpo")
    command.add_argument("settings", nargs="*", metavar="name=value", help="see docs/settings.md")
    command.set_defaults(run=notebook)

    command = commands.add_parser("init", help="write the notebooks, params and Makefile into a folder")
    command.add_argument("folder", type=Path)
    command.set_defaults(run=init)

    command = commands.add_parser("bench", help="time training and search beside TRL and transformers")
    kind = command.add_mutually_exclusive_group()
    kind.add_argument("--cases", default="", help="names separated by spaces; all by default")
    kind.add_argument("--gpu", action="store_true", help="check speed and memory at the papers' true shapes instead")
    kind.add_argument("--scaling", action="store_true", help="time ten times the examples, leaves and budget instead")
    kind.add_argument("--interfaces", action="store_true", help="time whole commands and Python calls instead")
    kind.add_argument("--counts", action="store_true", help="count a GPU's launches, bytes and memory, without one")
    command.add_argument("--images", default="", metavar="FOLDER", help="real images, for the case with real weights")
    command.add_argument("--parts", default="", help="of --gpu, separated by spaces; all by default")
    command.add_argument("--rehearse", action="store_true", help="run --gpu on small shapes, with or without a GPU")
    command.add_argument("--out", type=Path, default=Path("outputs"))
    command.add_argument(
        "--steps", type=int, choices=range(1, 101), metavar="N", default=2, help="after one to warm up"
    )
    command.set_defaults(run=bench)
