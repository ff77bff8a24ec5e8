"""Two processes against one. Run as a script, this file is the job."""

import atexit
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from georeason.support.files import read_json

pytestmark = pytest.mark.slow


def job(out, single):
    import georeason as gr
    from georeason.pipeline import data, ear, models
    from georeason.pipeline.geosolver import alignment, prm, problems, process, search
    from georeason.pipeline.geosolver import sft as solver
    from georeason.settings import load_settings
    from georeason.support import distributed

    def varied(completion_ids, **_):
        return [sum(tokens) % 5 for tokens in completion_ids]

    def levelled(run):
        """Later stages start from the single process's weights: a last bit can change a sampled token."""
        twin = single / run.folder.relative_to(out)
        distributed.on_main_process(lambda: run.adapter.rename(run.folder / "trained"))
        distributed.on_main_process(lambda: shutil.copytree(twin / "trained", run.adapter))
        return run

    process.SHARD, search.SHARD = 2, 3
    # Odd batches, one with fewer prompts than processes, and dropout.
    odd = {"train_examples": 9, "test_examples": 5, "sft_epochs": 1, "sft_batch": 3, "grpo_prompts": 3, "grpo_steps": 2}
    odd |= {"solver_scenes": 5, "solver_test_scenes": 1, "process_min_std": 0, "prm_batch": 3, "solver_max_tokens": 80}
    settings = load_settings(out=out, sft_learning_rate=1e-3, solver_steps=2, tree_chains=2, **odd)
    examples = data.prepare_data(settings)
    ear.run_ear(settings, examples, start := levelled(ear.run_sft(settings, examples)), [varied])
    # These need all processes' lengths and rewards. Groups of two are often equal, and so are replaced.
    pooled = {
        "grpo_loss": "dapo",
        "grpo_scaling": "batch",
        "grpo_updates": 2,
        "grpo_resamples": 1,
        "grpo_generations": 2,
    }
    ear.run_ear(settings.model_copy(update=pooled | {"variant": "dapo", "grpo_steps": 1}), examples, start, [varied])
    experiment = solver.Experiment(settings, problems.prepare_problems(settings))
    sft = levelled(solver.run_solver_sft(experiment))
    prm.run_prm(experiment)
    method = gr.Method(explore=gr.EntropyTree(2), rewards=[varied], advantages=gr.tree_advantages)
    alignment.run_alignment(experiment, method=method)  # a random model earns no real reward
    search.run_search(experiment, sft)
    models.describe_model(load_settings(out=out, backbone="demo", pretrain_steps=2), None)


def fail_if_gloo_runs():
    """A thread that outlives Python aborts the job now and then. This makes it fail every time."""
    if left := [name for path in Path("/proc/self/task").glob("*/comm") if "gloo" in (name := path.read_text())]:
        print("Still running:", left, file=sys.stderr, flush=True)
        os._exit(1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    one, two = (tmp_path_factory.mktemp(name) for name in ("one", "two"))
    subprocess.run([sys.executable, __file__, one, one], check=True)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    subprocess.run([*launch, "--main_process_port=0", __file__, two, one], check=True, timeout=400)
    return one / "smoke", two / "smoke"


def pairs(folders, pattern):
    found = [sorted(folder.glob(pattern)) for folder in folders]
    assert found[0]
    return zip(*found, strict=True)


@pytest.mark.parametrize(
    "place", [*(f"runs/*/{n}" for n in ("sft", "ear", "ear-dapo", "solver_sft", "prm", "tree_grpo")), "models/demo*"]
)
def test_each_trainer_ends_with_the_same_weights(folders, place):
    for paths in pairs(folders, f"{place}/**/*.safetensors"):
        one, two = (torch.cat([weight.flatten() for weight in load_file(path).values()]) for path in paths)
        assert (one - two).norm() / one.norm() < 1e-5


def test_logs_predictions_and_shards_are_the_same(folders):
    for one, two in pairs(folders, "runs/*/*/log.json"):
        for ours, theirs in zip(read_json(one), read_json(two), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-3)
    assert all(read_json(path)[0]["grad_norm"] > 0 for path in folders[1].glob("runs/*/*/log.json"))
    for one, two in (*pairs(folders, "runs/*/*/*.jsonl"), *pairs(folders, "runs/*/process/*/*.arrow")):
        assert one.read_bytes() == two.read_bytes()
    for paths in pairs(folders, "runs/*/search/[gs]*/*.json"):
        one, two = ([[trace["ids"] for trace in found] for found in read_json(path)["found"]] for path in paths)
        assert one == two


if __name__ == "__main__":
    atexit.register(fail_if_gloo_runs)  # the first to register runs last
    job(*map(Path, sys.argv[1:]))
