checkpoint: google/gemma-3-4b-it  # gated: accept its terms on the Hub, and run `hf auth login`
family: gemma3
activation_checkpointing: true  # its layers are not checkpointed by themselves when memory is short
weights_gib: 9
gpu_gib: 22  # an estimate, not a measurement
