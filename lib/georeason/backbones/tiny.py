"""Small random models of the real classes, with the real processor classes. They need no download."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models

_CHAT = (
    "{% for message in messages %}<|im_start|>{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_SMOL_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def piece_tokenizer(pieces: Sequence[str], control: Sequence[str]) -> Any:
    """Spells text in the fewest `pieces`, and anything else in bytes."""
    vocabulary = dict.fromkeys(["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in vocabulary], unk_id=0, byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=["<|im_start|>", *control],
    )


def random_model(
    family: str,
    pieces: Sequence[str] = (),
    text: dict[str, Any] | None = None,
    vision: dict[str, Any] | None = None,
    seed: int = 0,
) -> tuple[Any, Any]:
    """A model and its processor. `text` and `vision` override fields of the two configs."""
    tokenizer = piece_tokenizer(pieces, _SMOL_TOKENS if family == "idefics3" else list(_QWEN_TOKENS.values()))
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    text = _TEXT | {"vocab_size": len(tokenizer)} | ends | (text or {})
    text["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    build = _smolvlm if family == "idefics3" else _qwen
    config, processor = build(family, tokenizer, text, vision or {})
    torch.manual_seed(seed)
    return hf.AutoModelForImageTextToText.from_config(config), processor


def _qwen(family: str, tokenizer: Any, text: dict[str, Any], vision: dict[str, Any]) -> tuple[Any, Any]:
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    if family == "qwen3_vl":
        tower |= {"num_position_embeddings": 64}
        vision = tower | {"deepstack_visual_indexes": [0]} | vision
        processor_class, video_class = hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    else:
        vision = tower | {"fullatt_block_indexes": [1]} | vision
        processor_class, video_class = hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor
    pairs = text["head_dim"] // 2
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    config = hf.AutoConfig.for_model(
        family,
        text_config=text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}},
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=False,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()},
    )
    shape = config.vision_config
    images = hf.Qwen2VLImageProcessor(
        patch_size=shape.patch_size, merge_size=shape.spatial_merge_size, temporal_patch_size=shape.temporal_patch_size
    )
    template = _CHAT.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    return config, processor_class(images, tokenizer, video_class(), chat_template=template)


def _smolvlm(family: str, tokenizer: Any, text: dict[str, Any], vision: dict[str, Any]) -> tuple[Any, Any]:
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.Idefics3Config(
        text_config=text | {"model_type": "llama"},
        vision_config=tower | {"image_size": 128, "patch_size": 16} | vision,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    template = _CHAT.replace("IMAGE", "<image>")
    return config, hf.Idefics3Processor(hf.Idefics3ImageProcessor(), tokenizer, chat_template=template)
