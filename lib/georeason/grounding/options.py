"""The choices that `georeason ground` and `Grounder` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from georeason.runs.folders import model_run
from georeason.settings import SEGMENTER
from georeason.settings.loading import validated

Rule = Literal["greedy", "self_consistency", "best_of_n", "weighted_vote", "second_look", "second_look_mended"]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    budget: int = Field(default=1, ge=1, le=1024)  # answers for each window, of which a rule chooses one
    prm: Path | None = None  # the run of a second look or a GeoPRM, for the rules that read one
    # In place of the rule that has won on validation data, or else of greedy decoding.
    rule: Rule | None = None
    window: int | None = Field(default=None, ge=32, le=8192)  # its side in pixels
    bands: tuple[int, ...] = ()
    threshold: float | None = Field(default=None, ge=0, le=1)  # in place of the calibrated one
    all: bool = False  # every match, and not the best alone
    verifier: str = ""  # a CLIP or SigLIP model, with which `all` finds every object of a kind
    verifier_side: int | None = Field(default=None, ge=14, le=2048)
    masks: bool = False
    segmenter: str = SEGMENTER

    @model_validator(mode="after")
    def _verifier_has_work(self) -> Self:
        if (self.verifier or self.verifier_side) and not (self.verifier and self.all):
            raise ValueError("a verifier finds every object of a kind, so give both --all and --verifier")
        return self

    @classmethod
    def checked(cls, options: Mapping[str, object]) -> Self:
        return validated(cls, options, "Bad option.", "docs/imagery.md")

    @property
    def scale(self) -> str:
        """Names all that decides what a confidence means."""
        return f"budget {self.budget}, prm {self.prm and model_run(self.prm).key[:12]}"
