"""Chooses among a kernel's configurations by timing them."""

from warpweld.tile.autotuner import AutoTuner, autotune, jit, set_autotune_inputs

__all__ = ["AutoTuner", "autotune", "jit", "set_autotune_inputs"]
