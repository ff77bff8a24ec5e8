# RemoteZero's trainer with EAR's reward on the true boxes, for comparison.
zero_labels: true
zero_update: grpo
