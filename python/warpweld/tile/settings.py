"""The arguments of `jit` and `compile`."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warpweld.errors import UserError
from warpweld.tile.rules import Rules
from warpweld.tile.spelling import suggestion

# How the flags of nvcc start that change no result, or whose change is made.
_KNOWN_FLAGS = (
    "--use_fast_math",
    "-use_fast_math",
    "-O",
    "-g",
    "-W",
    "-lineinfo",
    "-std=",
    "--expt-",
    "--ptxas-options",
    "-U__CUDA_NO_",
    "-DENABLE_BF16",
    "-DNDEBUG",
)


class _AnyKey(type):
    def __getattr__(cls, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return name.lower().replace("_", ".", 1)


class PassConfigKey(metaclass=_AnyKey):
    """Keys of `pass_configs`. Only TL_ENABLE_FAST_MATH has an effect. The others name passes that warpweld lacks."""


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise UserError(
                f"unknown argument {name!r}.{suggestion(name, known)} The arguments are {', '.join(known)}."
            )


@dataclass(frozen=True)
class Settings:
    """Those from `target_host` on have no effect."""

    out_idx: int | Sequence[int] | None = None
    target: Any = None
    pass_configs: Mapping[Any, Any] | None = None
    compile_flags: str | Sequence[str] | None = None
    debug: bool = False
    target_host: Any = None
    execution_backend: str | None = None
    verbose: bool | None = None
    debug_root_path: str | None = None

    @staticmethod
    def parse(given: Mapping[str, Any]) -> Settings:
        check_keywords(given, Settings.__dataclass_fields__)
        settings = Settings(**given)
        target = settings.target.get("kind") if isinstance(settings.target, Mapping) else settings.target
        if target is not None and not str(target).startswith(("auto", "cuda")):
            raise UserError(
                f"the target must be 'cuda' or 'auto', not {target!r}. CPU tensors run in the emulator."
            )
        return settings

    def uses_fast_math(self, rules: Rules) -> bool:
        configs = self.pass_configs or {}
        if "use_fast_math" in str(self.compile_flags) or configs.get(PassConfigKey.TL_ENABLE_FAST_MATH):
            return True
        return rules.heeds_arguments and (
            "use_fast_math" in str(configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS))
            or not configs.get(PassConfigKey.TL_DISABLE_FAST_MATH, True)
        )

    def check_flags(self) -> None:
        """NVRTC gets none of them."""
        for given in self.compile_flags, (self.pass_configs or {}).get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS):
            for flag in shlex.split(given if isinstance(given, str) else " ".join(given or ())):
                if not flag.startswith(_KNOWN_FLAGS):
                    raise UserError(
                        f"the flag {flag!r} may change a result, and cannot be passed on. Remove it."
                    )
