# Random weights, for tests.
checkpoint: "random:qwen2_5_vl"
image_tokens: 16
