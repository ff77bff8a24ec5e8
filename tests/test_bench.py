import pytest

from georeason.bench import grpo, trees, workload
from georeason.bench.harness import CASES


@pytest.mark.parametrize("case", CASES)
def test_both_sides_of_a_case_take_every_step(case, tmp_path, monkeypatch):
    """On a shrunken workload. Nothing is timed."""
    monkeypatch.setitem(workload.SHAPES, workload.DEVICE, ((1, 48, 32, 2, 1, 400), (1, 32, 32, 2, [0])))
    monkeypatch.setattr(workload, "IMAGE_TOKENS", 4)
    monkeypatch.setattr(grpo, "PROMPTS", 1)
    monkeypatch.setattr(trees, "FORKS", (2, 4))
    monkeypatch.setattr(trees, "PEER_MICRO_BATCH", 32)
    for module in (grpo, trees):
        monkeypatch.setattr(module, "NEW_TOKENS", 6)

    class Enough(Exception):
        pass

    def hand_over():
        if next(turns) == 2:
            raise Enough

    for side, work in enumerate(CASES[case][1:]):
        turns = iter(range(3))
        with pytest.raises(Enough):
            work(workload.Job(tmp_path / str(side), 2, hand_over))
