"""Loops over tiles and round the devices. Only the engine imports them."""
