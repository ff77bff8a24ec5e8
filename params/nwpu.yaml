# Real weights on real imagery, sized for a CPU. Needs DATA, the NWPU VHR-10 folder.
backbone: smolvlm-256m
chips: 4
held_out_chips: 3
reasoning_share: 1  # the model has never been taught to point, so SFT uses every answer
image_tokens: 16  # 256 px, about the size of a chip
instruction: "Reply <think>why</think><answer>subject: box, object: box</answer>, boxes {frame}."
max_new_tokens: 48
lora_rank: 32
lora_alpha: 128
sft_epochs: 2
sft_batch: 4
sft_learning_rate: 7.0e-4
sft_dropout: 0
sft_validations: 2
grpo_steps: 100
grpo_prompts: 1
grpo_learning_rate: 1.0e-5
grpo_validations: 1
