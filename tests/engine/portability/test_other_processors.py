"""The native code on processors that this machine may not be, through emulators.

Each build must agree with this machine's portable kernels, which other tests hold to torch.
"""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import components

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="The other tests run natively."),
]

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
KERNELS = HERE / "run_kernels.cpp"
PORTABLE = KERNELS, CSRC / "kernels/portable.cpp", "-DKERNELS=portable_kernels"
COLLECTIVES = HERE / "run_collectives.cpp", CSRC / "collectives/exchange.cpp", "-pthread"
# A fused multiply-add would round some inputs to the neighbouring int16.
OPTIONS = "-std=c++17", "-ffp-contract=off", f"-I{CSRC}", f"-I{CSRC / 'kernels'}"
ARM = {"compiler": "aarch64-linux-gnu-g++", "runner": ["qemu-aarch64"]}


def output_of(folder, *arguments, compiler="g++", runner=()):
    for program in compiler, *runner[:1]:
        if not shutil.which(program):
            components.missing(f"Install {program}: g++-aarch64-linux-gnu and qemu-user on Debian.")
    program = folder / "program"
    subprocess.run([compiler, *OPTIONS, "-O1", "-o", program, *arguments], check=True)
    return subprocess.run([*runner, program], check=True, stdout=subprocess.PIPE, text=True).stdout


def assert_same_results(actual, expected):
    assert expected
    for pair in zip(actual.splitlines(), expected.splitlines(), strict=True):
        numbers = [np.array(line.split(), dtype=float) for line in pair]
        np.testing.assert_allclose(*numbers, rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.fixture(scope="module")
def portable_results(tmp_path_factory):
    return output_of(tmp_path_factory.mktemp("portable"), *PORTABLE, "-O0", "-fsanitize=address")


def test_kernels_on_arm(tmp_path, portable_results):
    assert_same_results(output_of(tmp_path, *PORTABLE, "-static", **ARM), portable_results)


def test_avx512_kernels_with_emulated_intrinsics(tmp_path, portable_results):
    """The BF16 and VNNI tables, each of which is the plain one but for its one instruction."""
    if not Path("/usr/include/simde").is_dir():
        components.missing("Install SIMDe: libsimde-dev on Debian.")
    source = (CSRC / "kernels/avx512.cpp").read_text()
    source = re.sub(r"#pragma GCC target.*", "", source)
    source = source.replace("<immintrin.h>", f'"{HERE / "emulated_avx512.h"}"')
    source = re.sub(r"__builtin_cpu_\w+\(.*?\)", "true", source)
    source = re.sub(r'asm\("(\w+).*', r"c = emulated_\1(c, a, b);", source)
    (tmp_path / "avx512.cpp").write_text(source)
    built = tmp_path / "avx512.o"
    options = *OPTIONS, "-w", "-Wno-psabi", "-o", built
    subprocess.run(["g++", "-c", *options, tmp_path / "avx512.cpp"], check=True)
    for table in "avx512_bf16_kernels", "avx512_vnni_kernels":
        results = output_of(tmp_path, KERNELS, built, f"-DKERNELS={table}")
        assert_same_results(results, portable_results)


def test_collectives_on_arm(tmp_path):
    assert output_of(tmp_path, *COLLECTIVES, "-static", **ARM) == "800 of 800\n"


def test_collectives_rely_on_no_processors_memory_order(tmp_path):
    """An emulator keeps x86's strict order. ThreadSanitizer checks against C++'s weak one."""
    # It cannot place its own memory under the widest address randomisation.
    runner = ["setarch", "--addr-no-randomize"]
    assert output_of(tmp_path, *COLLECTIVES, "-fsanitize=thread", runner=runner) == "800 of 800\n"
