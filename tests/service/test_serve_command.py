import subprocess
import sys

import pytest

from service.cli.serve import read_settings
from service.settings import Settings
from tests.service.harness import ROOT


def run(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_help_loads_no_runtime(command):
    helped = run("-X", "importtime", "-m", "service", *command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in helped.stderr.splitlines()}
    assert (helped.returncode, "Start the server" in helped.stdout, "typer" in imported) == (0, True, True)
    assert not imported & {"numpy", "onnx", "onnxruntime", "fastapi", "engine.exports"}


def test_a_flag_beats_the_environment(monkeypatch):
    for name, value in {"PORT": "1", "CACHE_BYTES": "2GiB", "PRELOAD": "a, b:2", "THREADS": ""}.items():
        monkeypatch.setenv(f"NARROWCAST_{name}", value)
    settings = read_settings(["--port", "2", "--allowed-hosts=x,y", "--allowed-hosts=z"])
    assert (settings.port, settings.cache_bytes, settings.threads) == (2, 2 << 30, None)
    assert (settings.preload, settings.allowed_hosts) == (["a", "b:2"], ["x", "y", "z"])


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        (["--host=0.0.0.0"], "--allow-anonymous"),
        (["--cache-bytes=lots"], "NARROWCAST_CACHE_BYTES"),
        (["--store=gs://bucket"], "s3://BUCKET/PREFIX"),
        (["--store=s3://"], "s3://BUCKET/PREFIX"),
        (["--store=s3:/bucket"], "s3://BUCKET/PREFIX"),
        (["--prot=1"], "--prot"),
    ],
)
def test_bad_settings_are_explained(capsys, flags, mention):
    with pytest.raises(SystemExit, match="2"):
        read_settings(flags)
    assert mention in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--allow-anonymous", "--api-keys=k", "--infer-keys=k"])
def test_keys_or_consent_open_other_addresses(flag):
    assert read_settings(["--host=0.0.0.0", flag]).host == "0.0.0.0"


def test_a_taken_port_is_one_line(server, tmp_path):
    failed = run("-m", "service", "serve", "--port", server.port, "--data-dir", tmp_path)
    assert (failed.returncode, len(failed.stderr.splitlines())) == (1, 1)
    assert "--port" in failed.stderr


def test_every_setting_is_documented():
    page = (ROOT / "docs/operations.md").read_text()
    assert [name for name in Settings.model_fields if f"`--{name.replace('_', '-')}`" not in page] == []
