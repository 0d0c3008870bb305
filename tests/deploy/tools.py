"""The programs that check the deployment files. A test skips when its program is absent."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not on PATH; .ci/install-tools puts it in build/tools/bin")


def run(program, *arguments, **options):
    require(program)
    done = subprocess.run(
        [program, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout
