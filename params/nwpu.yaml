# Real weights on real imagery, sized for a CPU. DATA is the NWPU VHR-10 folder; without it, the set is fetched.
backbone: smolvlm-256m
download: true
chips: 8
held_out_chips: 3
reasoning_share: 1
image_tokens: 16  # 256 px, about the size of a chip
vision_layers: 5
language_layers: 4
instruction: "Reply <think>why</think><answer>subject: box, object: box</answer>, boxes {frame}."
max_new_tokens: 48
optimizer: muon
lora_rank: 32
lora_alpha: 64
sft_share: 0.1  # RL learns from the answers of the rest
sft_epochs: 16
taught_epochs: 2.5
sft_batch: 4
sft_learning_rate: 0.02
sft_dropout: 0
sft_validations: 1
grpo_steps: 400
grpo_prompts: 8
grpo_learning_rate: 0.003
grpo_beta: 0
grpo_validations: 4
verifier: laion/CLIP-ViT-B-32-laion2B-s34B-b79K
verifier_side: 128
tight_reward: true
tight_rounds: 1
segmenter_side: 256  # about the size of a chip
contest_segmenter_side: 512
contest_objects: 400
zero_chips: 3
zero_held_out_chips: 50
zero_update: imitation
zero_evolve: false  # the cut-down policy can no longer answer yes or no
zero_rounds: 2
zero_learning_rate: 0.005
solver_chips: 2
solver_held_out_chips: 2
solver_instruction: "Reply <think>steps</think><answer>answer</answer>, boxes {frame}."
solver_max_tokens: 160
solver_sft_batch: 2
solver_sft_learning_rate: 0.01
solver_steps: 20
solver_prompts: 2
solver_learning_rate: 0.001
solver_ablations: false
process_trees: 20
process_injections: 5
prm_epochs: 1
prm_batch: 2
prm_tail: 10
prm_learning_rate: 0.005
look_encoder: facebook/dinov2-small  # the backbone's tower would scale each crop up to 256 px
look_layers: 8
look_side: 84
look_problems: 700
look_samples: 1
look_jitters: 2
search_budget: 8
search_tasks: grounding,detection,counting
search_small_beams: false
