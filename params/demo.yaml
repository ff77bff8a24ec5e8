# The paper's split sizes on generated scenes, with a small model trained on the spot. No download.
backbone: demo
generated: true
max_new_tokens: 32
optimizer: muon  # AdamW needs several times the steps on a model this small
lora_rank: 16
lora_alpha: 32
sft_epochs: 12
sft_batch: 32
sft_learning_rate: 0.02
sft_dropout: 0
sft_validations: 4
grpo_epochs: 2
grpo_prompts: 32
grpo_learning_rate: 0.006
grpo_temperature: 1.0
grpo_beta: 0  # no reference pass: its time buys more steps
grpo_validations: 4
zero_steps: 30
zero_learning_rate: 0.014
solver_max_tokens: 80
solver_sft_batch: 16
solver_sft_learning_rate: 0.015
solver_lora_rank: 32
segmenter_side: 192  # the scenes have 128 px
process_trees: 600
process_injections: 5
prm_batch: 8
prm_epochs: 1
prm_tail: 8
prm_learning_rate: 0.01
solver_steps: 40
solver_prompts: 16
solver_learning_rate: 0.0007
search_temperature: 0.7
search_settled: 0.2
