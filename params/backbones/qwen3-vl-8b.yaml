checkpoint: Qwen/Qwen3-VL-8B-Instruct
family: qwen3_vl
reported_as: Qwen3-VL-8B
weights_gib: 17
gpu_gib: 38  # an estimate, not a measurement
