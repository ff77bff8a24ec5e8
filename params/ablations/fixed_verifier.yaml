# RemoteZero: every round keeps the first round's verifier.
zero_evolve: false
