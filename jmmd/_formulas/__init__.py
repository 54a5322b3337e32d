"""What the engine knows of a kernel: its terms as data, and the tiles that are made from them."""
