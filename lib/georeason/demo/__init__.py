"""The demo's stand-in for a foundation model: a small Qwen3-VL, pre-trained on generated scenes."""
