checkpoint: llava-hf/llava-1.5-7b-hf
family: llava
reported_as: LLaVA-1.5-7b
weights_gib: 14
gpu_gib: 48  # an estimate, not a measurement
