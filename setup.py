"""Builds the native kernels and collectives. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """Compiles one extension's sources side by side, which setuptools does not."""

    def build_extension(self, ext):
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                objects = pool.map(lambda source: compile_in_turn([source], **options), sources)
                return [path for paths in objects for path in paths]

        self.compiler.compile = compile_at_once
        super().build_extension(ext)


def native_files(pattern):
    return sorted(path.as_posix() for path in Path("csrc").rglob(pattern))


setup(
    ext_modules=[
        Extension(
            "orchestrator.engine._native",
            sources=native_files("*.cpp"),
            depends=native_files("*.h"),
            language="c++",
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-wrapv"],
            # The planner needs no compiler, and the engine falls back to torch with a warning.
            optional=True,
        )
    ],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
