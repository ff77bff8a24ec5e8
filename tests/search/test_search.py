import pytest
import torch
from support import noise_problems, plain_inputs, randomise_adapter, tiny_backbone

from georeason.backbones import Frame
from georeason.data.answers import find_written_boxes
from georeason.data.images import open_image
from georeason.engine import Branch
from georeason.geosolver.prm import GeoPRM, StepScorer, new_head
from georeason.geosolver.search.adaptive import adaptive
from georeason.geosolver.search.beam import beam
from georeason.geosolver.search.sampling import greedy, sample
from georeason.geosolver.search.state import SearchState
from georeason.geosolver.solver import Solver
from georeason.rewards.process import TraceScore, largest_drop
from georeason.train.adapters import FrozenAdapter, new_adapter


@pytest.fixture(autouse=True)
def any_text_is_an_answer(monkeypatch):
    monkeypatch.setattr("georeason.geosolver.search.state.read_reply", lambda *_: "an answer")


def test_a_trace_without_an_answer_scores_nothing(tmp_path, monkeypatch):
    monkeypatch.undo()
    solver = generator()
    [[trace]] = greedy(SearchState(solver, judge(solver), noise_problems(tmp_path, 1)))
    assert trace.score == 0 < min(trace.steps)


def test_a_traces_score_may_keep_the_policys_own_probability(tmp_path):
    solver = generator()
    [[trace]] = greedy(SearchState(solver, judge(solver), noise_problems(tmp_path, 1), score=TraceScore("last", 2)))
    chance = torch.tensor(trace.rollout.logprobs).exp().prod() ** (1 / len(trace.rollout.logprobs))
    assert trace.score == pytest.approx(trace.steps[-1] * chance.item() ** 2, rel=1e-3)


def generator():
    """A quarter of its tokens end a step."""
    solver = Solver(tiny_backbone("qwen2_5_vl"), 14, "Think")
    solver.line_ends = frozenset(range(0, 256, 4))
    return solver


def judge(solver, **options):
    head = new_head(solver.backbone)
    torch.nn.init.normal_(head.weight, std=0.3, generator=torch.Generator().manual_seed(0))
    return GeoPRM(solver, head, **options)


def count_tokens(backbone):
    passed = []
    backbone.model.model.register_forward_pre_hook(
        lambda _, args, kwargs: passed.append(kwargs["input_ids"].numel()), with_kwargs=True
    )
    return passed


def test_beam_search_passes_each_token_through_each_model_once(tmp_path):
    solver, other = generator(), Solver(tiny_backbone("llava"), 99, "Judge")
    ours, theirs = count_tokens(solver.backbone), count_tokens(other.backbone)
    state = SearchState(solver, judge(other), noise_problems(tmp_path, 1))
    [[best]] = beam(state, budget=8, width=2)
    tree, mirror = best.rollout.leaf.tree, next(iter(state.scorer._mirrors.values())).tree
    assert len(best.steps) > 2
    assert sum(theirs) == len(mirror)
    assert sum(ours) == len(tree) - len({*range(len(tree.tokens))} - {*tree.parents})  # no leaf is fed back
    assert state.cache.size < sum(ours)  # pruned branches were freed


@pytest.mark.slow
def test_a_shared_base_gives_each_adapter_its_own_results(tmp_path):
    solver, problems = generator(), noise_problems(tmp_path, 2)
    adapter = new_adapter(solver.backbone, 4, 8)
    randomise_adapter(adapter, 1)
    prm = judge(solver, weights=FrozenAdapter.copy_of(adapter))
    randomise_adapter(adapter, 2)
    state = SearchState(solver, prm, problems)
    found = beam(state, budget=4, width=2)
    assert state.scorer.cache.passed == sum(len(root.leaf.tree) for root in state.roots) - len(solver.prefix)
    for problem, [trace] in zip(problems, found, strict=True):
        with prm.weights(), torch.no_grad():
            inputs = plain_inputs(solver.backbone, open_image(problem.image), trace.rollout.leaf)
            hidden = solver.backbone.model.model(**inputs).last_hidden_state[0, -len(trace.rollout.nodes) :]
            plain = prm.head(hidden)[solver.step_ends(trace.rollout.tokens), 0].sigmoid()
        assert trace.steps == pytest.approx(plain.tolist(), abs=1e-4)
        assert state.is_over(trace.rollout)


def test_another_familys_trace_is_read_in_the_prms_own_frame_and_tokens(tmp_path):
    [problem] = noise_problems(tmp_path, 1)
    theirs, ours = Solver(tiny_backbone("qwen2_5_vl"), 99), Solver(tiny_backbone("llava", frame=Frame(1000)), 99)
    [trace], [native], prm = theirs.targets([problem]), ours.targets([problem]), judge(ours)
    [ends] = StepScorer(prm, theirs).ends([problem], [trace])
    read = ours.backbone.decode(Branch(ends[-1].tree.root, ends[-1]).tokens)
    assert len(ends) == len(ours.step_ends(native.tokens)) == 3
    assert find_written_boxes(read)[-1] == pytest.approx(find_written_boxes(ours.completion(native))[-1], abs=8)
    assert find_written_boxes(theirs.completion(trace))[-1][2] < 50 < find_written_boxes(read)[-1][2]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [sample, adaptive])
def test_a_smaller_budget_is_the_start_of_a_larger_one_in_any_batch(tmp_path, strategy):
    solver, problems = generator(), noise_problems(tmp_path, 2)
    large, small = (
        strategy(SearchState(solver, judge(solver), problems), 8),
        strategy(SearchState(solver, judge(solver), problems[1:]), 3),
    )
    assert [trace.rollout.tokens for trace in large[1][:3]] == [trace.rollout.tokens for trace in small[0]]


def test_adaptive_search_stops_when_settled_and_regrows_from_before_the_drop(tmp_path):
    solver, problems = generator(), noise_problems(tmp_path, 2)
    scores = [trace.score for [trace] in greedy(SearchState(solver, judge(solver), problems))]
    found = adaptive(SearchState(solver, judge(solver), problems), 2, settled=sum(scores) / 2)
    [_], [first, second] = sorted(found, key=lambda traces: -traces[0].score)
    kept = [0, *(end + 1 for end in solver.step_ends(first.rollout.tokens))][largest_drop(first.steps)]
    assert second.rollout.tokens[:kept] == first.rollout.tokens[:kept]
    assert second.generated == second.verified == len(second.rollout.tokens) - kept
