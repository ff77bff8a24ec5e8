"""On shrunken workloads. Nothing is timed."""

import contextlib
import re
from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch

from georeason.bench import counts, efficiency, gpu, interfaces, scaling, search, stock, trees, workload
from georeason.bench.cases import CASES
from georeason.bench.shapes import SHAPES
from georeason.cli import main
from georeason.engine import Sampling, grow

pytestmark = pytest.mark.slow

SIDES = {
    f"{name}-{side}": (getattr(case, side), case.load) for name, case in CASES.items() for side in ("theirs", "ours")
}
SIDES = {name: side for name, side in SIDES.items() if not re.match("loss_(?!gspo)", name)}  # these differ by a word
SIDES |= {name: (partial(scaling._tenfold, *own), scaling.SMALL) for name, own in scaling.SIZES.items()}


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    text = {"num_hidden_layers": 1, "hidden_size": 48, "num_attention_heads": 2, "vocab_size": 400}
    for name, (family, *_) in list(SHAPES.items()):
        wider = {"hidden_size": 64, "num_hidden_layers": 2} if family == "qwen3_5" else {}
        monkeypatch.setitem(SHAPES, name, (family, text | wider, {}))
    for module in (trees, stock):
        monkeypatch.setattr(module, "PEER_MICRO_BATCH", 32)


def shrunken(load):
    load = replace(load, model="narrow-smolvlm") if load.model == workload.REAL_MODEL else load
    return replace(load, side=56, new_tokens=8, prompts=1, memory_gb=None)


@pytest.mark.parametrize(("work", "load"), [*SIDES.values(), *gpu.FITS.values()], ids=[*SIDES, *gpu.FITS])
def test_a_side_takes_every_step(work, load, tmp_path):
    class Enough(Exception):
        pass

    def hand_over():
        if next(turns) == 2:
            raise Enough

    turns = iter(range(3))
    with pytest.raises(Enough):
        work(workload.Job(shrunken(load), tmp_path / "job", 2, hand_over))


def test_each_job_runs_as_a_command_and_in_python(tmp_path, monkeypatch):
    def in_this_process(arguments, folder):
        with contextlib.chdir(folder):
            assert not (exec(arguments[1]) if arguments[0] == "-c" else main(arguments[2:]))
        assert (folder / "sft" / "finished").exists()
        return 1.0

    monkeypatch.setattr(interfaces, "_seconds", in_this_process)
    monkeypatch.setattr(interfaces, "SIZES", [1])
    monkeypatch.setattr(interfaces, "LOAD", shrunken(interfaces.LOAD))
    assert main(["bench", "--interfaces", "--out", str(tmp_path)]) == 0
    lines = (tmp_path / "bench" / "interfaces.csv").read_text().splitlines()
    assert lines[0] == "job,examples,command_s,python_s"
    assert [line.split(",")[:2] for line in lines[1:]] == [[job, "30"] for job in ("sft", "evaluate", "ground")]


def test_uneven_completions_average_a_third_of_the_limit(tmp_path):
    load = replace(shrunken(CASES["grpo_uneven"].load), new_tokens=60)
    solver, *_ = trees.our_models(load)
    starts = solver.ask(workload.Job(load, tmp_path, 1, None).problems()) * 200
    rollouts = grow(solver.backbone, starts, Sampling(60, workload.TEMPERATURE), range(200))
    assert fmean(len(rollout.nodes) for rollout in rollouts) == pytest.approx(20, abs=5)


def test_our_beam_search_takes_the_same_even_steps_as_its_peer(tmp_path, monkeypatch):
    lengths, grow_traces = [], search.SearchState.grow

    def recorded(*args, **options):
        traces = grow_traces(*args, **options)
        lengths.append({len(trace.rollout.nodes) for trace in traces})
        return traces

    monkeypatch.setattr(search.SearchState, "grow", recorded)
    job = workload.Job(shrunken(CASES["beam_search"].load), tmp_path, 1, None)
    monkeypatch.setattr(workload.Job, "repeat", lambda job, work: work(job.problems()))
    search.our_beam(job)
    assert lengths == [{2}, {4}, {6}, {8}]


def test_the_gpus_checks_of_agreement_run_on_a_cpu():
    checks = list(efficiency.efficiency(shrunken(workload.Workload())))
    assert [check.value < 1e-4 for check in checks if check.met is not None] == [True] * 4
    assert [check.value > 0 for check in checks if check.met is None] == [True] * 2


def test_the_counter_agrees_with_a_worked_example():
    def layer(inputs, weight):
        return (inputs @ weight).relu().add(1).mul(2)

    inputs, weight = torch.empty(64, 32, device="meta"), torch.empty(32, 16, device="meta")
    product, output = 4 * (64 * 32 + 32 * 16 + 64 * 16), 4 * 64 * 16
    with counts.Counter() as plain:
        layer(inputs, weight)
    with counts.Counter() as compiled:
        torch.compile(layer, backend=compiled.backend)(inputs, weight)
    assert (plain.launches, plain.moved, plain.held) == (4, product + 3 * 2 * output, 0)
    assert 2 * output <= plain.peak <= 3 * output
    assert (compiled.launches, compiled.moved, compiled.compilations) == (2, product + 2 * output, 1)


def test_uneven_steps_compile_nothing_new():
    load = replace(counts.LOADS[0], new_tokens=8, prompts=2)
    assert counts.recompilations(load, 3) == 0
