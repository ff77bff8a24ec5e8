import pytest
from support import noise_problems

from georeason.data.examples import Prediction
from georeason.geosolver.search.rules import Gain, Validated, gains_of
from georeason.runs.folders import Run
from georeason.support.errors import InputError


def gain(rule, value, low, budget=8, verifier="", task="counting"):
    return Gain(task=task, budget=budget, rule=rule, verifier=verifier, value=value, ci_low=low, ci_high=99, n=50)


def test_the_rule_is_the_best_that_has_beaten_greedy_within_the_budget():
    looks = [gain("second_look", value, low, budget, "ours") for value, low, budget in ((1, -1, 2), (9, 4, 8))]
    stored = Validated(gains=[gain("self_consistency", 3, 1), gain("best_of_n", 20, 0, verifier="prm"), *looks])
    assert stored.rule("counting", 8) == stored.rule("counting", 99) == ("second_look", 8)
    assert stored.with_only("another").rule("counting", 8) == ("self_consistency", 8)
    assert stored.rule("counting", 7) == stored.rule("grounding", 8) == Validated().rule("vqa", 8) == ("greedy", 1)


def test_gains_are_kept_beside_those_that_were_measured_alike(tmp_path):
    run, first, other = Run(tmp_path), gain("self_consistency", 3, 1), gain("self_consistency", 1, 0, budget=2)
    for gains in ([gain("self_consistency", 9, 9)], [first], [other]):
        Validated(gains=gains).store(run)
    assert Validated.of(run).gains == [first, other]
    Validated(temperature=0.5, gains=[other]).store(run)
    assert Validated.of(run) == Validated(temperature=0.5, gains=[other])
    (tmp_path / "search.json").write_text('{"format": 1, "gains": 3}')
    with pytest.raises(InputError, match=r"search\.json is damaged"):
        Validated.of(run)


@pytest.mark.parametrize(("scenes", "low"), [(9, 0), (10, 100)])
def test_a_few_scenes_show_nothing(tmp_path, scenes, low):
    [problem] = noise_problems(tmp_path, 1)
    problems = [problem.model_copy(update={"id": str(n), "source": str(n)}) for n in range(scenes)]
    said = [Prediction(id=p.id, entities=p.entities, completion="") for p in problems]
    [found] = gains_of(problems, said, [], "self_consistency", 4, "unused")
    assert (found.task, found.value, found.ci_low, found.verifier) == ("grounding", 100, low, "")
