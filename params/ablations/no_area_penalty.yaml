# RemoteZero: the verifier's confidence alone.
zero_penalty: 0
