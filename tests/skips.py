"""The plugin behind --forbid-skips: a skip fails unless its reason is one that CI cannot help."""

import pytest

EXPECTED = (
    "it needs CUDA",
    "the folder of public models is absent",
    # It imports torchvision, whose published build does not load beside a CPU build of PyTorch.
    "it needs timm",
    "this CPU has one instruction set",
    "only x86 has int16 attention",
    # A container or a sandboxed kernel may withhold these, even from root.
    "the replay needs root and namespaces",
    "a namespace of processes cannot be made here",
    "a private tmpfs cannot be mounted here",
    "the kernel does not count waiting",
)


def fail_if_unexpected(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(EXPECTED):
            report.outcome = "failed"
            report.longrepr = (
                f"unexpected skip: {reason}. Provide what it needs, or list it in tests/skips.py."
            )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_unexpected((yield))
