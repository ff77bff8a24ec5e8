# Random weights, for tests.
checkpoint: "random:idefics3"
image_tokens: 16
