"""Examples, the readers of public data sets, and the builders that write examples from labels."""
