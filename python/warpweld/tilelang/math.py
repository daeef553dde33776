"""Arithmetic on sizes."""

from warpweld.tile.maths import ceildiv as cdiv
from warpweld.tile.maths import next_power_of_2

__all__ = ["cdiv", "next_power_of_2"]
