"""The package as users install it: from a wheel and from a git URL, outside the checkout."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.serving.server import Server

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[2]


def pip(python, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "-q", *arguments], check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment that borrows this one's libraries, but not its editable install."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin" / "python"
    pip(python, "wheel", "--no-deps", "--wheel-dir", folder, f"git+{PROJECT.as_uri()}")
    pip(python, "install", "--no-deps", *folder.glob("*.whl"))
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


def test_the_wheel_holds_the_native_kernels(installed):
    code = "import orchestrator.engine._native as native; print(native.__file__)"
    path = subprocess.check_output([installed / "bin" / "python", "-c", code], cwd=installed)
    assert Path(os.fsdecode(path.strip())).is_relative_to(installed)


def test_it_draws_a_plan(installed):
    plan = ["plan", "Qwen/Qwen3-8B", "--devices", "2xH100", "--html", "plan.html"]
    subprocess.run([installed / "bin" / "orchestrator", *plan], cwd=installed, check=True)
    assert "<svg" in (installed / "plan.html").read_text()


def test_the_openai_client_chats_with_it(installed, tiny):
    command = installed / "bin" / "orchestrator"
    with Server.start(tiny, "--devices", "1xcpu", command=command, directory=installed) as server:
        answer = server.openai.chat.completions.create(
            model=str(tiny), messages=[{"role": "user", "content": "Hello"}], max_tokens=3
        )
    assert answer.usage.completion_tokens == 3 and answer.choices[0].message.content
