# Random weights, for tests.
checkpoint: "random:qwen3_vl"
image_tokens: 16
