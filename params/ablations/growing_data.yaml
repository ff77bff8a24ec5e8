# RemoteZero: each round adds an equal part of the training set.
zero_growing: true
