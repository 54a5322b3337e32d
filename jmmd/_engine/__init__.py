"""Sums over rows and over pairs of rows, tile by tile, on one device or a mesh."""
