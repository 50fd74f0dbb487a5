"""The build hook that adds precompiled kernels to a wheel. Only `make wheel` supplies them."""

import os

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrecompiledKernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        # The tag stays py3-none-any: where no entry matches, kernels compile on first use.
        if directory := os.environ.get("NEARKIN_PRECOMPILED_DIRECTORY"):
            build_data["force_include"][directory] = "nearkin/jit/precompiled"
