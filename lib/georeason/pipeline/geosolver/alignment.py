"""The stage of process-aware Tree-GRPO, and those of the paper's alignment ablation."""

from functools import partial

from georeason.geosolver.method import FULL, sampled_tokens, variant_method
from georeason.pipeline.geosolver.look import run_look
from georeason.pipeline.geosolver.prm import run_prm
from georeason.pipeline.geosolver.problems import Problems
from georeason.pipeline.geosolver.sft import Experiment, run_solver_sft
from georeason.pipeline.models import continuing
from georeason.pipeline.training import open_learner, reinforce
from georeason.runs.folders import Run, run_folder
from georeason.runs.stages import Stage
from georeason.settings.configs import Machine
from georeason.settings.geosolver import AlignmentConfig
from georeason.settings.rl import RlConfig
from georeason.train.method import Method

MOST_STEPS = 100  # of a variant with a token budget, in units of the full method's steps


def process_verifier(experiment: Experiment) -> Run:
    """The run that gives the process reward."""
    return run_look(experiment) if experiment.settings.solver_verifier == "second_look" else run_prm(experiment)


def run_alignment(experiment: Experiment, variant: str = FULL, method: Method | None = None) -> Run:
    """The full method, or `method` in its place, runs `solver_steps` updates. A variant samples as many tokens.

    A released policy has been aligned already, and is returned as it is.
    """
    settings, data, sft = experiment.settings, experiment.data, run_solver_sft(experiment)
    if settings.solver_released:
        return sft
    config, prm = AlignmentConfig.of(settings), process_verifier(experiment)
    inputs = continuing(sft, experiment.model) | {"budget": None, "method": variant}
    if variant != FULL:
        inputs["budget"] = sampled_tokens(full := run_alignment(experiment, FULL, method))
        if full.inputs.get("rewards"):  # the user's method: no setting says which one this is a variant of
            inputs["variant_of"] = full.key
    folder, work = run_folder(settings, variant), partial(_align, data, sft)
    standard = partial(variant_method, config, prm, variant)
    return Stage(folder, config, work, inputs, data, {"sft": sft, "prm": prm}, standard(method), standard).run(settings)


def aligned_policy(experiment: Experiment) -> Run:
    """The run that notebook 05 left, also if that trained the user's own method on this SFT run."""
    run, sft = Run(run_folder(experiment.settings, FULL)), run_solver_sft(experiment)
    users = run.finished and run.inputs.get("rewards") and run.inputs["sft"] == sft.key
    return run if users else run_alignment(experiment)


def _align(data: Problems, sft: Run, run: Run, config: AlignmentConfig, machine: Machine, method: Method) -> None:
    budget, rate = run.inputs["budget"], config.solver_learning_rate or config.grpo_learning_rate
    steps = config.solver_steps * (MOST_STEPS if budget else 1)
    length = {"grpo_epochs": 1, "grpo_steps": steps, "grpo_validations": 0}
    rl = RlConfig.of(config, **length, grpo_prompts=config.solver_prompts, grpo_learning_rate=rate)
    reinforce(run, open_learner(run.record["inputs"], config, machine, sft), data, rl, machine, method, budget=budget)
