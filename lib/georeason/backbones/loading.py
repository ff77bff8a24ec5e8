"""From a Hub name or a local folder to a backbone."""

from typing import Any

import torch
import transformers as hf

from georeason import team
from georeason.backbones import internvl_chat
from georeason.backbones.base import Backbone
from georeason.backbones.frames import Frame
from georeason.backbones.internvl import InternVL
from georeason.backbones.llava import Llava, LlavaOneVision
from georeason.backbones.mrope import Glm4V, Qwen2VL, Qwen3VL, Qwen25VL
from georeason.backbones.smolvlm import SmolVLM
from georeason.errors import InputError

FAMILIES: dict[str, type[Backbone]] = {
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "internvl": InternVL,
    "llava": Llava,
    "llava_onevision": LlavaOneVision,
    "glm4v": Glm4V,
    "idefics3": SmolVLM,
}


def wrap(model: Any, processor: Any, image_tokens: int, frame: Frame | None = None) -> Backbone:
    return FAMILIES[model.config.model_type](model, processor, image_tokens, frame)


def load_backbone(checkpoint: str, image_tokens: int, frame: Frame | None = None) -> Backbone:
    """In bf16 on a GPU, and in fp32 on a CPU."""
    team.place()  # "cuda" is then this process's GPU
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    options = {"dtype": dtype, "device_map": device, "output_loading_info": True}
    try:
        described = hf.PreTrainedConfig.get_config_dict(checkpoint)[0]
        family = described.get("model_type")
        if family == internvl_chat.MODEL_TYPE:
            config, weights, processor = internvl_chat.native_parts(checkpoint, described)
            model, report = hf.InternVLForConditionalGeneration.from_pretrained(
                None, config=config, state_dict=weights, **options
            )
        elif family in FAMILIES:
            processor = hf.AutoProcessor.from_pretrained(checkpoint, trust_remote_code=False)
            model, report = hf.AutoModelForImageTextToText.from_pretrained(checkpoint, **options)
        else:
            kind = f"a {family} model" if family else "not a model: it has no config.json with a model_type"
            raise InputError(f"{checkpoint} is {kind}. Choose one of: {', '.join(FAMILIES)}.")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load model {checkpoint!r}. Give a Hub name or a model's folder.\n{error}") from None
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise InputError(
            f"{checkpoint} lacks {len(missing)} weights that {type(model).__name__} needs, such as {missing[0]}. "
            "Download it again, or choose a checkpoint in transformers' own layout."
        )
    if not processor.chat_template:
        raise InputError(f"{checkpoint} has no chat template. Copy chat_template.jinja from its instruct model.")
    return wrap(model, processor, image_tokens, frame)
