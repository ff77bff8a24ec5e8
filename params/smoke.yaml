# Runs every step in seconds, with no download. Its scores mean nothing.
backbone: tiny-qwen3-vl
stand_in: true
generated: true
train_examples: 24
val_examples: 4
test_examples: 8
reasoning_share: 1
max_new_tokens: 32
sft_epochs: 12
sft_batch: 4
sft_learning_rate: 1.0e-2
sft_validations: 2
grpo_steps: 4
grpo_validations: 2
zero_rounds: 2
zero_steps: 2
