"""Which rows belong together, and which of them may be relabelled."""
