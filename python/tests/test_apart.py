"""Runs the tests in `apart/`, each file in a process that has more packages installed.

The other tests must not see those: transformers behaves differently beside timm, and every library
does beside `flash-attn`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent


def install(folder, *what):
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
    subprocess.run([*pip, "--no-compile", "--target", folder, *what], check=True)
    return folder


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    # setuptools builds inside the source.
    return install(folder / "site", shutil.copytree(TESTS.parent / "flash-attn", folder / "source"))


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    requirements = TESTS / "apart/requirements.txt"
    return install(tmp_path_factory.mktemp("libraries"), "--no-deps", "-r", requirements)


def python(folders, *arguments):
    path = os.pathsep.join(map(str, filter(None, [*folders, os.environ.get("PYTHONPATH")])))
    # For some models, transformers would download kernels in place of the ones under test.
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    command = sys.executable, *arguments
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("stand_in", ["stand_in"]),
        ("stand_in_rotary", ["stand_in"]),
        ("libraries_on_the_stand_in", ["stand_in", "libraries"]),
        ("libraries_on_the_switch", ["libraries"]),
    ],
)
def test_in_a_process_of_its_own(name, needs, request):
    command = "-m", "pytest", "--quiet", "-p", "no:cacheprovider", TESTS / f"apart/{name}.py"
    result = python(map(request.getfixturevalue, needs), *command)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_stand_in_without_our_package_says_what_to_install(stand_in):
    script = "import sys; sys.modules['flash_attn_hip'] = None; import flash_attn"
    assert (
        "stand-in of flash-attn-hip; run `pip install .`" in python([stand_in], "-c", script).stderr
    )
