"""The stages that the notebooks call, and the folders that they keep."""
