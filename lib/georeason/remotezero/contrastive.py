"""A verifier from a CLIP or SigLIP model: how much better a crop matches its query than the query's rivals.

Not in the paper. Such a model's score for one text means little alone, so the texts compete in a softmax.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from torch import Tensor

from georeason.remotezero.reward import Verdict
from georeason.support.batching import batches
from georeason.support.devices import default_device
from georeason.support.errors import InputError

FAMILIES = ("clip", "siglip", "siglip2")
CAPTION = "an aerial photo of {query}."
# Rivals of every query, so that a crop of nothing in particular has something else to be.
BACKGROUND = (
    *("empty ground", "bare ground", "trees", "buildings", "a road"),
    *("water", "grass", "a runway", "pavement", "a roof"),
)
PER_PASS = 64


def is_contrastive(checkpoint: str, revision: str | None = None) -> bool:
    try:
        return hf.PreTrainedConfig.get_config_dict(checkpoint, revision=revision)[0].get("model_type") in FAMILIES
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {checkpoint!r}. Give a model's Hub name or folder.\n{error}") from None


class ContrastiveVerifier:
    """Each crop is stretched to a square of `side` pixels, by default the model's own, so that none of it is lost."""

    def __init__(
        self,
        checkpoint: str,
        rivals: Sequence[str] = (),
        caption: str = CAPTION,
        side: int | None = None,
        revision: str | None = None,
    ) -> None:
        if not is_contrastive(checkpoint, revision):
            raise InputError(f"{checkpoint!r} is no CLIP or SigLIP model. Give the Hub name or folder of one.")
        try:
            options = {"revision": revision, "dtype": torch.float32, "device_map": default_device()}
            self.model = hf.AutoModel.from_pretrained(checkpoint, **options).eval()
            self.images = hf.AutoImageProcessor.from_pretrained(checkpoint, revision=revision)
            self.tokenizer = _tokenizer(checkpoint, revision)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load {checkpoint!r} with its tokenizer and image processor.\n{error}") from None
        vision = self.model.config.vision_config
        self.patch = vision.patch_size
        self.side = side or getattr(vision, "image_size", None) or self.patch * round(vision.num_patches**0.5)
        if side and side % self.patch:
            raise InputError(f"{checkpoint} reads patches of {self.patch} px. Make verifier_side a multiple of that.")
        self.caption, self.rivals = caption, list(dict.fromkeys([*rivals, *BACKGROUND]))
        self._rival_texts = self._texts(self.rivals)

    @torch.no_grad()
    def __call__(self, crops: Sequence[Image.Image], queries: Sequence[str]) -> list[Verdict]:
        texts = dict(zip(self.rivals, self._rival_texts, strict=True))
        if new := [query for query in dict.fromkeys(queries) if query not in texts]:
            texts.update(zip(new, self._texts(new), strict=True))
        seen = self.model.logit_scale.exp() * torch.cat([self._crops(some) for some in batches(crops, PER_PASS)])
        asked = (seen * torch.stack([texts[query] for query in queries])).sum(1)
        itself = torch.tensor([[rival == query for rival in self.rivals] for query in queries], device=seen.device)
        others = (seen @ self._rival_texts.T).masked_fill(itself, -torch.inf).logsumexp(1)
        return [Verdict(share, 1 - share) for share in (asked - others).double().sigmoid().tolist()]

    @torch.no_grad()
    def _texts(self, queries: Sequence[str]) -> Tensor:
        """SigLIP has learnt lower-case text, padded to its full length with no mask. CLIP reads up to its end mark."""
        is_clip, length = self.model.config.model_type == "clip", self.model.config.text_config.max_position_embeddings
        options = {"padding": is_clip or "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
        captions = [self.caption.replace("{query}", query).lower() for query in queries]
        ids = self.tokenizer(captions, padding_side="right", **options)["input_ids"].to(self.model.device)
        return F.normalize(self.model.get_text_features(input_ids=ids).pooler_output)

    def _crops(self, crops: Sequence[Image.Image]) -> Tensor:
        squares = [crop.resize((self.side, self.side)) for crop in crops]
        if self.model.config.model_type == "siglip2":  # NaFlex, which takes any number of patches
            inputs, options = self.images(squares, max_num_patches=(self.side // self.patch) ** 2), {}
        else:
            inputs = self.images(squares, do_resize=False, do_center_crop=False)
            options = {"interpolate_pos_encoding": True}
        inputs = inputs.convert_to_tensors("pt").to(self.model.device)
        return F.normalize(self.model.get_image_features(**inputs, **options).pooler_output)


def _tokenizer(checkpoint: str, revision: str | None) -> Any:
    try:
        return hf.AutoTokenizer.from_pretrained(checkpoint, revision=revision)
    except ImportError:  # SigLIP's own class wants sentencepiece, and its tokenizer.json needs nothing
        return hf.PreTrainedTokenizerFast.from_pretrained(checkpoint, revision=revision)
