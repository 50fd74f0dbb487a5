"""The choice of a CPU tier, and the loading of its precompiled entries."""

import re
from pathlib import Path

import pytest

import nearkin
from nearkin.jit import tiers
from nearkin.jit.cache import get_host_features
from nearkin.jit.tiers import CODE_SELECTING_FEATURES, X86_TIERS, select_tier
from tests.jit.package_copy import CALL_KERNEL, PackageCopy

PORTABLE, AVX2, AVX512 = X86_TIERS
CALL_MICROKERNEL = """
import ctypes
from nearkin.jit import compiler, simd

def get_vector_bits():
    bits = 128 << sum(map(simd.has_target_feature, ("avx2", "avx512f")))
    return simd.make_constant(bits, simd.I64)

address = compiler.compile_microkernel("bits", get_vector_bits)
result = ctypes.c_int64()
ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address)(ctypes.addressof(result))
print(result.value, "cached" if compiler._microkernels["bits"].owner.cache_hits else "compiled")
"""
EXPORT_TIERS = """
import pathlib
from nearkin.jit.cross_compiler import export_entries
from nearkin.jit.tiers import TIERS
for tier in TIERS:
    export_entries(compiler.list_specializations(), tier, pathlib.Path(sys.argv[1], tier.name))
"""
# The CPU then appears to have none of the features in sys.argv[1].
HIDE_FEATURES = """
from llvmlite import binding
features = binding.get_host_cpu_features()
features.update({name: False for name in features if name.startswith(tuple(sys.argv[1].split()))})
binding.get_host_cpu_features = lambda: features
"""
PRINT_OPENED_TIERS = """
import atexit, os
opened_tiers = set()

def record_tier(event, arguments):
    if event == "open" and "precompiled" + os.sep in str(arguments[0]):
        opened_tiers.add(os.path.basename(os.path.dirname(arguments[0])))

sys.addaudithook(record_tier)
atexit.register(lambda: print(*opened_tiers))
"""


@pytest.mark.parametrize(
    ("host_features", "expected_tier", "has_same_microkernels"),
    [
        (AVX512.features | {"avx512vpopcntdq"}, AVX512, True),
        (AVX512.features - {"avx512vnni"}, AVX2, False),
        (AVX2.features | {"avxvnni", "sha"}, AVX2, True),
        (AVX2.features - {"bmi2"}, PORTABLE, False),
        (PORTABLE.features | {"avx"}, PORTABLE, True),
    ],
)
def test_select_tier_returns_highest_supported(
    monkeypatch, host_features, expected_tier, has_same_microkernels
):
    monkeypatch.setattr(tiers, "TIERS", X86_TIERS)
    assert select_tier(host_features) is expected_tier
    assert expected_tier.has_same_microkernels(host_features) == has_same_microkernels


def test_select_tier_rejects_tier_if_any_feature_is_missing(monkeypatch):
    monkeypatch.setattr(tiers, "TIERS", X86_TIERS)
    for feature in AVX512.features:
        tier = select_tier(AVX512.features - {feature})
        assert tier is None or feature not in tier.features


def test_code_selecting_features_include_all_that_microkernels_test():
    paths = Path(nearkin.__file__).parent.rglob("*.py")
    source = "\n".join(path.read_text("utf-8") for path in paths)
    tested_features = set(re.findall(r'has_target_feature\("([^"]+)"\)', source))
    assert tested_features
    assert tested_features <= CODE_SELECTING_FEATURES


@pytest.fixture(scope="module")
def precompiled_package(tmp_path_factory):
    if not AVX2.features <= get_host_features():
        pytest.skip("needs a CPU with AVX2")
    package = PackageCopy(tmp_path_factory.mktemp("precompiled_package"))
    package.run_script(
        CALL_KERNEL + CALL_MICROKERNEL + EXPORT_TIERS,
        package.directory / "jit" / "precompiled",
        cache_directory=package.root / "build_cache",
        NUMBA_BOUNDSCHECK=0,
    )
    return package


@pytest.mark.xdist_group("precompiled_package")
@pytest.mark.parametrize(
    ("hidden_features", "setup", "environment", "expected_output"),
    [
        ("avx512", "", {}, "1 cached 256 cached avx2"),
        ("avx f16c fma", "", {}, "1 cached 128 cached portable"),
        ("avx512 bmi2", "", {}, "1 cached 256 compiled portable"),
        ("avx512", "", {"NUMBA_CPU_NAME": "generic"}, "1 compiled 128 compiled"),
        ("avx512", "", {"NUMBA_BOUNDSCHECK": 1}, "1 compiled 256 compiled avx2"),
        ("avx512", "import numba; numba.__version__ = '0'", {}, "1 compiled 256 compiled avx2"),
    ],
)
def test_process_loads_only_matching_precompiled_entries(
    precompiled_package, tmp_path, hidden_features, setup, environment, expected_output
):
    script = HIDE_FEATURES + PRINT_OPENED_TIERS + setup + CALL_KERNEL + CALL_MICROKERNEL
    environment = {"NUMBA_BOUNDSCHECK": 0} | environment
    output = precompiled_package.run_script(
        script, hidden_features, cache_directory=tmp_path, **environment
    )
    assert output.split() == expected_output.split()
