"""The one boundary between what a user passes and what a core computes."""

from jmmd._call.call import Call, Given, optional
from jmmd._call.cleaning import usable

__all__ = ["Call", "Given", "optional", "usable"]
