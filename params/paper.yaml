# The EAR paper's Table 5, on one A800 or H200. Without DATA, each paper's released set is fetched.
# Its learning rates are the defaults, which fall to a tenth with trains=all.
paper_data: true
backbone: qwen2.5-vl-3b
check_first: true
lora_rank: 8
lora_alpha: 32
sft_warmup: 0.05
sft_max_length: 2048
sft_batch: 16
grpo_warmup: 0.01
grpo_max_length: 1536
grpo_prompts: 4
grpo_generations: 8
grpo_beta: 0.0025
solver_max_tokens: 1024  # Geo-CoT380k's reasoning runs to several paragraphs
