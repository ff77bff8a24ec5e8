"""From a Hub name or a local folder to a backbone."""

from copy import deepcopy
from dataclasses import fields
from importlib.util import find_spec
from typing import Any

import torch
import transformers as hf
from transformers.utils import find_adapter_config_file

from georeason.backbones import internvl_chat
from georeason.backbones.base import PROMPT_VERSION, Backbone
from georeason.backbones.frames import Frame
from georeason.backbones.gemma import Gemma3
from georeason.backbones.internvl import InternVL
from georeason.backbones.llava import Llava, LlavaOneVision
from georeason.backbones.mrope import Glm4V, Qwen2VL, Qwen3VL, Qwen25VL, Qwen35
from georeason.backbones.smolvlm import SmolVLM
from georeason.support import distributed
from georeason.support.devices import default_device
from georeason.support.errors import InputError

FAMILIES: dict[str, type[Backbone]] = {
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_5": Qwen35,
    "gemma3": Gemma3,
    "internvl": InternVL,
    "llava": Llava,
    "llava_onevision": LlavaOneVision,
    "glm4v": Glm4V,
    "idefics3": SmolVLM,
}


def wrap(
    model: Any, processor: Any, image_tokens: int, frame: Frame | None = None, prompt_version: int = PROMPT_VERSION
) -> Backbone:
    return FAMILIES[model.config.model_type](model, processor, image_tokens, frame, prompt_version)


def load_backbone(
    checkpoint: str,
    image_tokens: int,
    frame: Frame | None = None,
    revision: str | None = None,
    prompt_version: int = PROMPT_VERSION,
    load_in_4bit: bool = False,
) -> Backbone:
    """In bf16 on a GPU, and in fp32 on a CPU. `revision` is a Hub model's commit."""
    distributed.place()  # "cuda" is then this process's GPU
    device = default_device()
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    # Left to itself, transformers would fetch kernels from the Hub on a GPU, for the layers that we compile.
    options = {"dtype": dtype, "device_map": device, "use_kernels": False, "output_loading_info": True}
    options |= {"quantization_config": four_bits(dtype)} if load_in_4bit else {}
    try:
        described = hf.PreTrainedConfig.get_config_dict(checkpoint, revision=revision)[0]
        _refuse_adapter(checkpoint, revision, has_model=bool(described))
        family = described.get("model_type")
        if family == internvl_chat.MODEL_TYPE:
            config, weights, processor = internvl_chat.native_parts(checkpoint, described, revision)
            model, report = hf.InternVLForConditionalGeneration.from_pretrained(
                None, config=config, state_dict=weights, **options
            )
        elif family in FAMILIES:
            processor = hf.AutoProcessor.from_pretrained(checkpoint, revision=revision, trust_remote_code=False)
            model, report = hf.AutoModelForImageTextToText.from_pretrained(
                checkpoint, config=model_config(described), revision=revision, **options
            )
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
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack it, and then give no gradients
            layer.support_avx512bf16_for_cpu = False
    return wrap(model, processor, image_tokens, frame, prompt_version)


def four_bits(dtype: torch.dtype) -> Any:
    """QLoRA's NF4, for the layers of the language model. The tower, the embeddings and the head stay as they are."""
    if not find_spec("bitsandbytes"):
        raise InputError("load_in_4bit needs bitsandbytes. Run: pip install bitsandbytes")
    return hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[r"(?!model\.language_model\.layers\.).*"],
    )


def model_config(described: dict[str, Any]) -> Any:
    """The config that a `config.json` describes.

    GLM-4.1V was first published flat, with the language model's fields at the top. transformers ignores them there,
    and its defaults lack `partial_rotary_factor`.
    """
    kind = hf.CONFIG_MAPPING[described["model_type"]]
    if kind is hf.Glm4vConfig and "text_config" not in described:
        outer = {"model_type", "torch_dtype", *(field.name for field in fields(kind))}
        text = {name: value for name, value in described.items() if name not in outer}
        described = {name: value for name, value in described.items() if name in outer} | {"text_config": text}
    return kind.from_dict(deepcopy(described))


def _refuse_adapter(checkpoint: str, revision: str | None, has_model: bool) -> None:
    """transformers would apply it, and nothing tells whether the weights beside it hold it already."""
    if not find_adapter_config_file(checkpoint, revision=revision):
        return
    merge = "merge it first (`georeason export RUN` does that for a run), and give the merged folder"
    if has_model:
        raise InputError(
            f"{checkpoint} holds both a model and a LoRA adapter. If the adapter is merged into the weights already, "
            f"remove adapter_config.json and adapter_model.safetensors. If it is not, {merge}."
        )
    raise InputError(f"{checkpoint} is a LoRA adapter without its base model: {merge}.")
