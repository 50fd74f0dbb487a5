"""The classes of CPU for which a wheel holds precompiled code."""

import platform
from typing import NamedTuple

CODE_SELECTING_FEATURES = frozenset(
    {"avx2", "avx512bw", "avx512f", "avx512vnni", "f16c", "fp-armv8"}
)
"""Every feature that a microkernel passes to `simd.has_target_feature`."""


class CpuTier(NamedTuple):
    """A compilation target. `features` must include every feature that `cpu_name` implies."""

    name: str
    cpu_name: str
    features: frozenset[str]

    def format_features(self) -> str:
        """Return the features in LLVM's syntax."""
        return ",".join(f"+{feature}" for feature in sorted(self.features))

    def has_same_microkernels(self, host_features: frozenset[str]) -> bool:
        """Return whether a microkernel emits the same code for this tier as for the host."""
        return not (self.features ^ host_features) & CODE_SELECTING_FEATURES


# The microarchitecture levels of the x86-64 psABI.
_V2 = frozenset({"crc32", "cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
X86_TIERS = (
    CpuTier("portable", "x86-64-v2", _V2),
    CpuTier("avx2", "x86-64-v3", _V3),
    CpuTier("avx512", "x86-64-v4", _V4 | {"avx512vnni"}),
)
_GENERIC_TIERS = (CpuTier("portable", "generic", frozenset()),)

TIERS = X86_TIERS if platform.machine().lower() in ("x86_64", "amd64") else _GENERIC_TIERS
"""The tiers of this architecture. Each has all the features of the one before it."""


def parse_features(text: str) -> frozenset[str]:
    """Return the enabled features of an LLVM feature string, such as "+avx2,-avx512f"."""
    return frozenset(item[1:] for item in text.split(",") if item.startswith("+"))


def select_tier(host_features: frozenset[str]) -> CpuTier | None:
    """Return the highest tier whose instructions the host can execute."""
    return next((tier for tier in reversed(TIERS) if tier.features <= host_features), None)
