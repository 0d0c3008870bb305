"""Under --forbid-skips, which .ci/run sets, a missing tool cannot pass unseen."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = """
import pytest

@pytest.fixture(scope="module")
def browser():
    pytest.skip("there is no Chromium on PATH")

def test_fixture(browser): ...
def test_body(): pytest.skip("nginx is not on PATH")
@pytest.mark.skipif(True, reason="promtool is not on PATH")
def test_mark(): ...
def test_expected(): pytest.skip("it needs CUDA: scripts/check-gpu")
@pytest.mark.xfail
def test_known_to_fail(): assert False
"""


def test_every_way_to_skip_fails_unless_its_reason_is_expected(tmp_path):
    (tmp_path / "test_tools.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    flags = ["-p", "tests.conftest", "--forbid-skips", "--continue-on-collection-errors", "-rA"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags, f"--rootdir={tmp_path}", tmp_path],
        cwd=ROOT,
        env=os.environ | {"PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    failed = re.findall(r"^(?:FAILED|ERROR) \S*test_(\w+)(?:\.py)?(?: - .*)?$", done.stdout, re.MULTILINE)
    assert (done.returncode, sorted(failed)) == (1, ["body", "fixture", "mark", "module"]), done.stdout
    assert "unexpected skip: there is no Chromium on PATH" in done.stdout
    assert "1 skipped, 1 xfailed" in done.stdout
