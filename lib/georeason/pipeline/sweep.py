"""`make reproduce-table2` and its like: the notebooks, for each backbone, seed, ablation and point of a sweep."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, product
from pathlib import Path
from typing import Any

from georeason.ear.results import STAGES
from georeason.evaluation.page import PAGE, note_origin
from georeason.evaluation.tables import write_table
from georeason.pipeline.comparison import compare
from georeason.pipeline.data import prepare_data
from georeason.pipeline.ear import unfinished_stages
from georeason.pipeline.notebooks import execute
from georeason.pipeline.preflight import preflight
from georeason.pipeline.report import report_figure, write_page
from georeason.runs.folders import Run, run_folder
from georeason.runs.splits import Data
from georeason.settings import ABLATION_TABLES, Settings, load_settings
from georeason.settings.configs import DataConfig
from georeason.settings.geosolver import SearchConfig
from georeason.settings.sweeps import Sweep, points
from georeason.support.errors import InputError, raise_failures

GRPO, REMOTEZERO, TABLES = "03_ear_grpo", "04_remotezero", "07_tables_figures"
ALIGNMENT, SEARCH = "05_geoprm_tree_grpo", "06_test_time_search"
NOTEBOOKS = {"remotezero": [REMOTEZERO], "geosolver": [ALIGNMENT, SEARCH]}  # EAR's depend on what is finished
PAPER_BACKBONES = {"remotezero": "qwen3-vl-8b", "geosolver": "glm-4.1v-9b"}
SEARCHING = SearchConfig.model_fields.keys() - {"seed"}
Plan = tuple[dict[str, Any], Settings]  # a notebook's parameters, and what they come to


def reproduce(
    table: str, backbones: Sequence[str], seeds: Sequence[str], parameters: dict[str, Any], sweep: Sweep | None = None
) -> None:
    """Settings and needs are checked before the first notebook. A plan that fails does not stop the others.

    A `sweep` ends in a comparison of its runs, in place of EAR's tables.
    """
    if parameters.get("profile") == "paper" and table in PAPER_BACKBONES and not any(backbones):
        backbones = [PAPER_BACKBONES[table]]
    started, failures = time.monotonic(), dict[str, str]()
    planned = plans(backbones, seeds, parameters, sweep)
    if table in NOTEBOOKS:
        trained = _run_each(NOTEBOOKS[table], planned, failures, searching=bool(SEARCHING & {*(sweep or ())}))
    else:
        trained = _train_each(table, planned, failures)
    if trained:
        values, settings = list(trained.values())[-1]
        if sweep and len(trained) > 1:
            _write_comparison(list(map(Run, trained)), settings.folder, "-".join(["sweep", table, *sweep]))
        if sweep or table in NOTEBOOKS:
            write_page(settings)
        else:
            execute(TABLES, values, settings)
        say_finished(table, settings, started)
    raise_failures(failures)


def run_notebooks(
    names: Sequence[str], backbones: Sequence[str], seeds: Sequence[str], parameters: dict[str, Any]
) -> None:
    """Some of those from GRPO's to the search's, with no report."""
    _run_each(names, plans(backbones, seeds, parameters), failures := dict[str, str]())
    raise_failures(failures)


def ablations_of(table: str) -> list[str]:
    """The runs that it has beside Table 2's."""
    return [name for name in ABLATION_TABLES.get(table, ()) if name not in STAGES]


def say_finished(table: str, settings: Settings, started: float) -> None:
    minutes = (time.monotonic() - started) / 60
    print(f"Finished reproduce-{table} in {minutes:.1f} minutes. See {settings.folder / PAGE}.", flush=True)
    if settings.profile != "paper" and table != "all":
        command = f"make reproduce-{table} PROFILE=paper"
        print(f"These are not the paper's model or data. For its setting:\n  {command}", flush=True)


def plans(
    backbones: Sequence[str], seeds: Sequence[str], parameters: dict[str, Any], sweep: Sweep | None = None
) -> list[Plan]:
    each = product(points(sweep or {}, parameters.get("variant", "")), backbones, seeds)
    typed = [parameters | {"backbone": backbone, "seed": seed} | point for point, backbone, seed in each]
    return [(values, load_settings(**values)) for values in typed]


def _train_each(table: str, planned: Sequence[Plan], failures: dict[str, str]) -> dict[Path, Plan]:
    """EAR's notebooks. It gives the folder of each GRPO run, with its plan."""
    for _, settings in planned:
        try:
            preflight(settings)
        except InputError as error:
            failures[_name(settings, planned)] = str(error)
    trained = dict[Path, Plan]()
    for _, alike in groupby(planned, lambda plan: (plan[1].folder, DataConfig.of(plan[1]))):
        together = list(alike)
        if not (ready := [plan for plan in together if _name(plan[1], planned) not in failures]):
            continue
        execute("01_data_prep", *ready[0], [ready[0][1].folder / "data"])
        data = prepare_data(ready[0][1])
        for values, settings in together:
            run_folder(settings, "sft").parent.mkdir(parents=True, exist_ok=True)  # so that its rows show as missing
            if (name := _name(settings, planned)) not in failures:
                with _going_on(name, failures):
                    trained |= dict.fromkeys(_train(table, values, data), (values, settings))
    return trained


def _run_each(
    names: Sequence[str], planned: Sequence[Plan], failures: dict[str, str], searching: bool = False
) -> dict[Path, Plan]:
    """It gives each plan's last policy or, if `searching`, its search. Search runs for the first seed alone."""
    trained = dict[Path, Plan]()
    for values, settings in planned:
        policy = "solver_sft" if settings.solver_released else "tree_grpo"
        last = {GRPO: "ear", ALIGNMENT: policy, SEARCH: "search"}
        folders = {name: run_folder(settings, last.get(name, f"round{settings.zero_rounds}")) for name in names}
        with _going_on(_name(settings, planned), failures):
            preflight(settings)
            for name in (ran := [name for name in names if name != SEARCH or settings.seed == planned[0][1].seed]):
                execute(name, values, settings, [folders[name]])
            if (shown := names[-1] if searching else names[0]) in ran:
                trained[folders[shown]] = values, settings
    return trained


def _write_comparison(runs: Sequence[Run], profile: Path, name: str) -> None:
    comparison = compare(*runs)
    note_origin(profile / "tables" / f"{name}.csv", runs)
    print(f"\n{write_table(comparison.table, profile / 'tables', name, comparison.caption)}")
    report_figure(comparison.figure(), profile, name, comparison.origin, runs)
    print(f"Wrote tables/{name}.* and figures/{name}.* in {profile}.", flush=True)


def _name(settings: Settings, planned: Sequence[Plan]) -> str:
    """The backbone's, unless another checkpoint has that name too. In a sweep, with the variant or ablation."""
    others = [other for _, other in planned]
    shared = any(other.backbone == settings.backbone and other.checkpoint != settings.checkpoint for other in others)
    swept = (name for name in ("ablation", "variant") if len({getattr(other, name) for other in others}) > 1)
    return " ".join([settings.checkpoint if shared else settings.backbone, *(getattr(settings, n) for n in swept)])


@contextmanager
def _going_on(name: str, failures: dict[str, str]) -> Iterator[None]:
    """Say a failure at once, and keep it for the end."""
    try:
        yield
    except InputError as error:
        failures[name] = str(error)
        print(f"{name} failed: {error}", file=sys.stderr, flush=True)


def _train(table: str, values: dict[str, Any], data: Data) -> list[Path]:
    folders = []
    ablations = [{"ablation": name} for name in ablations_of(table)]
    for parameters in (values | ablation for ablation in [{}, *ablations]):
        settings = load_settings(**parameters)
        todo = unfinished_stages(settings, data)
        if not todo:
            print(f"Reusing {run_folder(settings, 'ear')}")
        elif settings.check_first:
            _check(values)
        if todo & {"baseline", "sft"}:
            execute("02_sft", parameters, settings, [run_folder(settings, "baseline"), run_folder(settings, "sft")])
        if "ear" in todo:
            execute(GRPO, parameters, settings, [run_folder(settings, "ear")])
        folders.append(run_folder(settings, "ear"))
    return folders


def _check(values: dict[str, Any]) -> None:
    """In a process of its own, which gives all GPU memory back."""
    words = [f"{name}={value}" for name, value in values.items()]
    if subprocess.run([sys.executable, "-m", "georeason.cli", "check", *words], check=False).returncode:
        raise InputError("It did not pass `make check`: see above. To train it all the same, set check_first=false.")
