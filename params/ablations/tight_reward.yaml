# RemoteZero: our reward, which also asks SAM 2 whether the box outlines one whole object.
tight_reward: true
