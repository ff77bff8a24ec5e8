import pytest

from georeason.errors import InputError
from georeason.files import read_json
from georeason.pipeline import process
from georeason.pipeline.alignment import FULL, VARIANTS, run_alignment, sampled_tokens
from georeason.pipeline.models import load_policy
from georeason.pipeline.prm import OUTCOME_ONLY, SHUFFLED, load_prm, open_prm, run_prm
from georeason.pipeline.problems import prepare_problems
from georeason.pipeline.runs import FINISHED
from georeason.pipeline.search import run_rescoring, run_search
from georeason.pipeline.solver import Workshop, run_solver_sft
from georeason.report import search
from georeason.report.alignment import alignment, seed_runs
from georeason.settings import load_settings

pytestmark = pytest.mark.filterwarnings("ignore:GRPO has no signal")


def workshop(out, **changes):
    settings = load_settings(out=out, **{"solver_test_scenes": 1, "process_min_std": 0} | changes)
    return Workshop(settings, prepare_problems(settings))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return workshop(tmp_path_factory.mktemp("geosolver"))


def test_process_data_resumes_with_the_missing_shards_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "SHARD", 1)
    run = process.run_process_data(workshop(tmp_path, process_min_std=0.1))
    rows, (kept, lost, *_) = process.process_data(run, "injection").to_list(), sorted(run.folder.glob("injection/*"))
    assert len(process.process_data(run, "trees")) == 0  # every rollout of a random model is wrong alike
    written = kept.stat().st_mtime_ns
    for path in (lost, run.folder / FINISHED):
        path.unlink()
    process.run_process_data(workshop(tmp_path, process_min_std=0.1))
    assert process.process_data(run, "injection").to_list() == rows
    assert kept.stat().st_mtime_ns == written


def test_variants_get_the_full_methods_tokens_and_their_runs_load(shop):
    runs = {name: run_alignment(shop, name) for name in VARIANTS}
    budget = sampled_tokens(runs[FULL])
    for run in runs.values():
        assert budget <= sampled_tokens(run) < budget + run.log[-1]["sampled_tokens"]
    table = alignment(seed_runs(shop.settings, run_solver_sft(shop), runs[FULL]), shop.data.test)
    assert set(table["variant"]) == {"sft", *VARIANTS, "tree_grpo_minus_sft", "tree_grpo_minus_grpo"}
    assert load_policy(runs[FULL].folder).predict(shop.data.test) == runs[FULL].predictions()


def test_a_stored_prm_is_the_one_beside_the_policy(shop):
    beside, alone = open_prm(shop, run_prm(shop), run_solver_sft(shop)), load_prm(run_prm(shop))
    ours, theirs = (prm.steps(shop.data.test, prm.solver.teach(shop.data.test)) for prm in (beside, alone))
    assert ours[0] == pytest.approx(theirs[0], abs=1e-4)
    assert abs(ours[0][0] - 0.5) > 1e-3
    shop.adapter(None)
    with pytest.raises(InputError, match="replaced"):
        beside.steps(shop.data.test, beside.solver.teach(shop.data.test))
    with pytest.raises(InputError, match="not a finished GeoPRM"):
        load_prm(run_solver_sft(shop))


def test_verifiers_and_data_ablations_rescore_the_same_samples(shop):
    policy = run_solver_sft(shop)
    run, sizes = run_search(shop, policy), {}
    searched = search.Searched(run, shop.data.test)
    for name in (OUTCOME_ONLY, SHUFFLED, "trees", "injection", "both_equal"):
        sizes[name] = read_json(run_prm(shop, name).folder / "data.json")["samples"]
    assert sizes[OUTCOME_ONLY] == sizes[SHUFFLED] == sizes["trees"] + sizes["injection"]
    assert sizes["both_equal"] == min(sizes["trees"], sizes["injection"])
    again = search.rescored(run_rescoring(shop, run, policy, run_prm(shop)))
    for name, own in searched.stored("samples")[0].items():
        assert again[name][1] == pytest.approx(own[1].steps, abs=1e-4)
    table = search.strategies(searched).set_index(["variant", "task", "metric"])["value"]
    assert table["best_of_n", "counting", "tokens"] == pytest.approx(
        2 * table["self_consistency", "counting", "tokens"]
    )


def test_a_prm_guides_a_generator_of_another_family(shop):
    other = workshop(shop.settings.out, backbone="tiny-smolvlm", search_prm=str(run_prm(shop).folder))
    run = run_search(other, run_solver_sft(other))
    assert run.record["inputs"]["prm"] == run_prm(shop).key
    assert all(0 < min(own[0].steps) < 1 for own in search.Searched(run, other.data.test).stored("beam2")[0].values())
    assert not (run.folder.parent / "prm").exists()
