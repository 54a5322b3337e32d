"""Two-sample tests: statistics turned into p-values."""
