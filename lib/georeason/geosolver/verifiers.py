"""The two verifiers, GeoPRM and the second look, wherever either serves."""

from peft import PeftModel

from georeason.engine import KVCache
from georeason.engine.policy import Policy
from georeason.geosolver.look.verifier import LOOK, LookScorer, SecondLook, is_look, stored_look
from georeason.geosolver.prm import HEAD, GeoPRM, StepScorer, attach_prm
from georeason.geosolver.solver import Solver
from georeason.runs.content import check_same_base
from georeason.runs.folders import Run
from georeason.support.files import file_digest

Verifier = GeoPRM | SecondLook
Scorer = StepScorer | LookScorer  # a verifier that follows one generator's traces


def attach_verifier(policy: Policy, adapter: PeftModel, run: Run) -> Verifier:
    """A stored one, which shares the policy's base weights."""

    def base() -> Policy:
        check_same_base(run, policy.description)
        return policy

    return stored_look(run, base) if is_look(run) else attach_prm(policy, adapter, run)


def scorer_of(verifier: Verifier, generator: Policy, cache: KVCache | None = None) -> Scorer:
    if isinstance(verifier, SecondLook):
        return LookScorer(verifier, generator)
    assert isinstance(generator, Solver)
    return StepScorer(verifier, generator, cache)


def verifier_name(run: Run) -> str:
    """Its head's digest, which an export keeps. Empty for a run that is no verifier."""
    return next((file_digest(path)[:12] for name in (LOOK, HEAD) if (path := run.folder / name).is_file()), "")
