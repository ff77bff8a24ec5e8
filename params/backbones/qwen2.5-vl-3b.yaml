checkpoint: Qwen/Qwen2.5-VL-3B-Instruct
family: qwen2_5_vl
reported_as: Qwen2.5-VL-3B
weights_gib: 8
gpu_gib: 22  # an estimate, not a measurement
