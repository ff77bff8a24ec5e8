"""The random models of the benchmarks: the papers' true shapes for a GPU, and narrow ones for a CPU."""

from typing import Any


def _text(layers: int, width: int, mlp: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def _tower(depth: int, width: int, mlp: int, heads: int, **more: Any) -> dict[str, Any]:
    return {"depth": depth, "hidden_size": width, "intermediate_size": mlp, "num_heads": heads} | more


_NARROW = _text(9, 256, 1376, 8, 1, 4748)
_QWEN25_TOWER = _tower(32, 1280, 3420, 16, fullatt_block_indexes=[7, 15, 23, 31])
_QWEN3_TOWER = _tower(27, 1152, 4304, 16, deepstack_visual_indexes=[8, 16, 24], num_position_embeddings=2304)
_SMOL_TOWER = {"num_hidden_layers": 6, "hidden_size": 160, "intermediate_size": 640, "image_size": 512}
# The family, the language model and the tower.
SHAPES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "qwen2.5-vl-3b": ("qwen2_5_vl", _text(36, 2048, 11008, 16, 2, 151936), _QWEN25_TOWER),
    "qwen2.5-vl-7b": ("qwen2_5_vl", _text(28, 3584, 18944, 28, 4, 152064), _QWEN25_TOWER),
    "qwen3-vl-8b": ("qwen3_vl", _text(36, 4096, 12288, 32, 8, 151936), _QWEN3_TOWER),
    "glm-4.1v-9b": ("glm4v", _text(40, 4096, 13696, 32, 2, 151552), _tower(24, 1536, 13696, 12)),
    # This one has the 3B model's ratio of vision to language FLOPs.
    "narrow-qwen2.5-vl": ("qwen2_5_vl", _NARROW, _tower(6, 160, 428, 2, fullatt_block_indexes=[5])),
    "narrow-qwen3-vl": ("qwen3_vl", _NARROW, _tower(6, 160, 640, 2)),
    "narrow-qwen3.5": ("qwen3_5", _NARROW | {"num_hidden_layers": 8}, _tower(6, 160, 640, 2)),
    "narrow-gemma3": ("gemma3", _NARROW | {"sliding_window": 1024}, _SMOL_TOWER),
    "narrow-smolvlm": ("idefics3", _NARROW, _SMOL_TOWER),
}
