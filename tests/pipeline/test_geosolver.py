import shutil
from statistics import fmean
from weakref import WeakSet

import pytest
from safetensors.torch import load_file

from georeason.data.examples import by_image
from georeason.geosolver.method import FULL, VARIANTS, sampled_tokens
from georeason.geosolver.report import search
from georeason.geosolver.report.alignment import alignment, seed_runs
from georeason.geosolver.search.rules import Validated
from georeason.grounding.grounder import Grounder
from georeason.pipeline import models
from georeason.pipeline.comparison import compare
from georeason.pipeline.geosolver import process
from georeason.pipeline.geosolver.alignment import run_alignment
from georeason.pipeline.geosolver.look import run_look
from georeason.pipeline.geosolver.prm import OUTCOME_ONLY, SHUFFLED, run_prm
from georeason.pipeline.geosolver.problems import prepare_problems
from georeason.pipeline.geosolver.search import run_look_search, run_rescoring, run_rules, run_search
from georeason.pipeline.geosolver.sft import Experiment, open_prm, run_solver_sft
from georeason.pipeline.models import load_policy, load_prm
from georeason.runs import stages
from georeason.runs.folders import FINISHED
from georeason.runs.reach import Reached
from georeason.settings import load_settings
from georeason.support.errors import InputError
from georeason.support.files import read_json

pytestmark = pytest.mark.slow


def experiment_in(out, **changes):
    settings = load_settings(out=out, **{"solver_test_scenes": 1, "process_min_std": 0} | changes)
    return Experiment(settings, prepare_problems(settings))


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    return experiment_in(tmp_path_factory.mktemp("geosolver"))


def test_geoprms_stage_holds_one_model_at_a_time(tmp_path, monkeypatch):
    loaded, held, load = WeakSet(), [], models.load_backbone

    def counting(*arguments):
        held.append(len(loaded))
        loaded.add((backbone := load(*arguments)).model)
        return backbone

    monkeypatch.setattr(models, "load_backbone", counting)
    monkeypatch.setattr(stages, "reach", lambda *_: Reached([], {}, []))  # `held` grows, and would count as an edit
    run_prm(experiment_in(tmp_path, solver_scenes=2))
    assert held == [0] * 4  # SFT, process data, training, and the verdicts


def test_sft_teaches_its_share_of_the_images(tmp_path, monkeypatch):
    taught = []
    monkeypatch.setattr("georeason.pipeline.training.SupervisedTrainer", lambda *given: taught.extend(given[2]))
    for step in ("fit", "store_test_answers"):
        monkeypatch.setattr(f"georeason.pipeline.training.{step}", lambda *_: None)
    monkeypatch.setattr(stages, "reach", lambda *_: Reached([], {}, []))
    run_solver_sft(experiment := experiment_in(tmp_path, solver_reasoning_share=0.3))
    images = by_image(experiment.data.train)
    assert taught == images[0] + images[3]


def test_process_data_resumes_with_the_missing_shards_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "SHARD", 1)
    run = process.run_process_data(experiment_in(tmp_path, process_min_std=0.1))
    rows, (kept, lost, *_) = process.process_data(run, "injection").to_list(), sorted(run.folder.glob("injection/*"))
    assert len(process.process_data(run, "trees")) == 0  # every rollout of a random model is wrong alike
    written = kept.stat().st_mtime_ns
    for path in (lost, run.folder / FINISHED):
        path.unlink()
    process.run_process_data(experiment_in(tmp_path, process_min_std=0.1))
    assert process.process_data(run, "injection").to_list() == rows
    assert kept.stat().st_mtime_ns == written


def test_variants_get_the_full_methods_tokens_and_their_runs_load(experiment):
    runs = {name: run_alignment(experiment, name) for name in VARIANTS}
    budget = sampled_tokens(runs[FULL])
    for run in runs.values():
        assert budget <= sampled_tokens(run) < budget + run.log[-1]["sampled_tokens"]
    table = alignment(seed_runs(experiment.settings, run_solver_sft(experiment), runs[FULL]), experiment.data.test)
    assert set(table["variant"]) == {"sft", *VARIANTS, "tree_grpo_minus_sft", "tree_grpo_minus_grpo"}
    assert load_policy(runs[FULL].folder).predict(experiment.data.test) == runs[FULL].predictions()


def test_a_stored_prm_is_the_one_beside_the_policy(experiment):
    beside, alone = (
        open_prm(run_solver_sft(experiment), run_prm(experiment), experiment.settings),
        load_prm(run_prm(experiment)),
    )
    ours, theirs = (
        prm.steps(experiment.data.test, prm.solver.targets(experiment.data.test)) for prm in (beside, alone)
    )
    assert ours[0] == pytest.approx(theirs[0], abs=1e-4)
    assert abs(ours[0][0] - 0.5) > 1e-3
    with pytest.raises(InputError, match="not a finished GeoPRM"):
        load_prm(run_solver_sft(experiment))


def test_verifiers_and_data_ablations_rescore_the_same_samples(experiment):
    policy = run_solver_sft(experiment)
    run, sizes = run_search(experiment, policy), {}
    searched = search.Searched(run, experiment.data.test)
    for name in (OUTCOME_ONLY, SHUFFLED, "trees", "injection", "both_equal"):
        sizes[name] = read_json(run_prm(experiment, name).folder / "data.json")["samples"]
    assert sizes[OUTCOME_ONLY] == sizes[SHUFFLED] == sizes["trees"] + sizes["injection"]
    assert sizes["both_equal"] == min(sizes["trees"], sizes["injection"])
    again = search.rescored(run_rescoring(experiment, run, policy, run_prm(experiment)))
    for name, traces in searched.stored("samples")[0].items():
        assert again[name][1] == pytest.approx(traces[1].steps, abs=1e-4)
    table = search.strategies(searched).set_index(["variant", "task", "metric"])["value"]
    assert table["best_of_n", "counting", "tokens"] == pytest.approx(
        2 * table["self_consistency", "counting", "tokens"]
    )


def test_a_second_look_guides_search_training_and_ground(experiment):
    policy, look, test = run_solver_sft(experiment), run_look(experiment), experiment.data.test
    rules = run_rules(experiment, policy, [look])
    assert {gain.rule for gain in Validated.of(policy).gains} == {
        "self_consistency",
        "second_look",
        "second_look_mended",
    }
    searched = search.Searched(run_look_search(experiment, policy), test, rules=rules)
    table = search.strategies(searched).set_index(["variant", "task", "metric"])["value"]
    for metric in ("mean", "tokens"):  # one validation scene shows nothing
        assert table["validated", "all", metric] == table["greedy", "all", metric]
    traces = {p.id: [searched.stored(name)[0][p.id][0] for name in ("greedy", "samples")] for p in test}
    assert all(trace.verified >= len(trace.boxes) for pair in traces.values() for trace in pair)
    crops = fmean(sum(trace.verified for trace in pair) for pair in traces.values())
    assert table["second_look", "all", "verifier_tokens"] == pytest.approx(crops)
    assert table["second_look_mended", "all", "generated_tokens"] == table["second_look", "all", "generated_tokens"]
    shutil.rmtree(searched.look.folder / "mended")  # as version 0.6 stored it
    older = search.Searched(searched.look, test, rules=rules)
    assert set(searched.names) - set(older.names) == {"second_look_mended"}
    assert {gain.rule for gain in older.validated.gains} < set(older.names)
    looking = Experiment(experiment.settings.model_copy(update={"solver_verifier": "second_look"}), experiment.data)
    assert run_alignment(looking).inputs["prm"] == look.key
    grounder = Grounder(policy, budget=2, prm=look.folder, rule="second_look_mended")
    assert grounder.predict.verifier.head.state_dict().keys() == load_file(look.folder / "look.safetensors").keys()
    assert grounder.ground(test[0].image, test[0].query).windows == 1
    with pytest.raises(InputError, match="reads a GeoPRM"):
        Grounder(policy, budget=2, prm=look.folder, rule="best_of_n")


def test_a_prm_guides_a_generator_of_another_family(experiment):
    other = experiment_in(experiment.settings.out, backbone="tiny-smolvlm", search_prm=str(run_prm(experiment).folder))
    run = run_search(other, run_solver_sft(other))
    assert run.record["inputs"]["prm"] == run_prm(experiment).key
    assert all(
        0 < min(traces[0].steps) < 1 for traces in search.Searched(run, other.data.test).stored("beam2")[0].values()
    )
    assert not (run.folder.parent / "prm").exists()


def test_searches_are_compared_by_strategy(experiment):
    policy, other = run_solver_sft(experiment), experiment_in(experiment.settings.out, variant="b", search_settled=0)
    runs = run_search(experiment, policy), run_search(other, run_solver_sft(other))
    assert run_prm(other).record["shared_with"] == "prm"
    table = compare(*runs).table
    assert list(table)[:3] == ["run", "search_settled", "metric"]
    beam = search.strategies(search.Searched(runs[0], experiment.data.test)).query(
        "variant == 'beam' and task == 'all'"
    )
    assert table.query("metric == 'beam'")["value"].iloc[0] == beam["value"].iloc[0]
