checkpoint: Qwen/Qwen3-VL-4B-Instruct
family: qwen3_vl
reported_as: Qwen3-VL-4B
weights_gib: 9
gpu_gib: 22  # an estimate, not a measurement
