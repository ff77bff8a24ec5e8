"""Beyond the paper: the second look, a verifier that checks each box of a trace on a crop of that box."""
