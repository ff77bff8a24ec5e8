checkpoint: Qwen/Qwen3.5-4B
family: qwen3_5
activation_checkpointing: true  # its layers are not checkpointed by themselves when memory is short
weights_gib: 9
gpu_gib: 30  # an estimate, not a measurement
