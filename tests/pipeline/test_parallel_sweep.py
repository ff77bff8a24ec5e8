"""The order of `make reproduce-all`, with the notebooks left out."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from georeason.cli import main
from georeason.pipeline import parallel_sweep, sweep
from georeason.settings import load_settings
from georeason.support.errors import InputError


@pytest.fixture
def ran(monkeypatch):
    """What was started, in order, on two cores."""
    ran = []

    def execute(name, values, settings, stages=()):
        ran.append((name[:2], settings.seed, settings.ablation or settings.solver_ablations))

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(parallel_sweep, "ProcessPoolExecutor", lambda workers, *_: ThreadPoolExecutor(workers))
    monkeypatch.setattr(sweep, "execute", execute)
    monkeypatch.setattr(sweep, "reproduce", lambda table, *_: ran.append(table))
    return ran


def reproduce_all(out, *settings):
    return main(["reproduce", "all", "profile=smoke", f"out={out}", "solver_ablations=true", *settings])


def test_every_notebook_runs_after_those_that_it_needs(tmp_path, ran):
    assert reproduce_all(tmp_path, "seed=3 4") == 0
    names = ("grpo_only", "no_tag_reward", "no_relation_reward", "count_missed")
    ablations = [("03", seed, name) for seed in (3, 4) for name in names]
    main_runs, others = [("05", 3, False), ("05", 4, False)], [("05", 3, True), ("05", 4, True), ("06", 3, False)]
    orders = [(main_runs, others, [("06", 3, True)]), (["table2"], ablations, [("07", 4, True)])]
    orders.append((["table2"], [("04", 3, True), ("04", 4, True)]))
    assert sorted(ran, key=str) == sorted({job for order in orders for jobs in order for job in jobs}, key=str)
    for earlier, later in (pair for order in orders for pair in pairwise(order)):
        assert max(map(ran.index, earlier)) < min(map(ran.index, later))
    assert (tmp_path / "smoke" / "report.html").exists()


def test_one_long_job_holds_up_no_other(tmp_path, monkeypatch, ran):
    searched, record = threading.Event(), sweep.execute

    def execute(name, values, settings, stages=()):
        record(name, values, settings)
        if name == sweep.SEARCH and settings.solver_ablations:
            searched.set()

    monkeypatch.setattr(sweep, "execute", execute)
    monkeypatch.setattr(sweep, "reproduce", lambda *_: ran.append(searched.wait(60)))
    assert reproduce_all(tmp_path) == 0
    assert ran.index(True) == 4


def test_a_failure_in_one_process_lets_the_other_finish_and_is_reported(tmp_path, monkeypatch, capsys, ran):
    def table(*_):
        raise InputError("No data.")

    monkeypatch.setattr(sweep, "reproduce", table)
    assert reproduce_all(tmp_path) == 1
    assert sorted(name for name, *_ in ran) == ["05", "05", "06", "06"]
    assert "No data." in capsys.readouterr().err


def test_several_processes_take_the_tables_in_turn(tmp_path, ran):
    assert reproduce_all(tmp_path, "gpus=2") == 0
    assert ran == ["table2", "table3", "table4", "remotezero", "geosolver"]


@pytest.mark.parametrize(
    ("profile", "own", "room"),
    [
        ("demo", {}, True),
        ("demo", {"backbone": "qwen2.5-vl-3b"}, False),
        ("demo", {"data": "examples.jsonl"}, False),
        ("nwpu", {}, False),
        ("paper", {}, False),
    ],
)
def test_only_a_small_model_on_generated_scenes_runs_in_parallel(profile, own, room):
    assert parallel_sweep.has_room_for_two(load_settings(profile, **own)) == room
