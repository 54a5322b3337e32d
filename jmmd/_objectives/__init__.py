"""Choosing and weighting rows so that an MMD is small."""
