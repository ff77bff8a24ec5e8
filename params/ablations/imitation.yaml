# RemoteZero: fine-tune on each query's best sample, in place of GRPO.
zero_update: imitation
