checkpoint: Qwen/Qwen2-VL-2B-Instruct
family: qwen2_vl
reported_as: Qwen2-VL-2B
weights_gib: 5
gpu_gib: 16  # an estimate, not a measurement
