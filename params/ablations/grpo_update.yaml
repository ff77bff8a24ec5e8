# RemoteZero: the paper's update, in a profile that imitates.
zero_update: grpo
