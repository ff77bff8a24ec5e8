checkpoint: llava-hf/llava-onevision-qwen2-7b-ov-hf
family: llava_onevision
reported_as: LLaVA-OneVision
weights_gib: 16
gpu_gib: 44  # an estimate, not a measurement
image_tokens: 1485  # the overview and one tile, the least that it takes
sft_max_length: 2304  # room for that image and the longest answer
grpo_max_length: 2304
