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
solver_scenes: 6000
solver_reasoning_share: 0.03  # RL learns from the answers of the rest
solver_max_tokens: 80
solver_sft_epochs: 16
solver_sft_batch: 8
solver_sft_learning_rate: 0.015
solver_lora_rank: 32
segmenter_side: 192  # the scenes have 128 px
tree_chains: 4  # small trees leave time for more problems
tree_forks: 1
tree_continuations: 1
process_trees: 1000
process_injections: 3
prm_soft: true
prm_ranking: 0.3
prm_batch: 8
prm_epochs: 1
prm_tail: 8
prm_learning_rate: 0.01
look_side: 64
solver_steps: 250
solver_prompts: 32
solver_learning_rate: 0.0016
search_aggregate: last
search_likelihood: 1
search_settled: 0.4
search_val_images: 80
