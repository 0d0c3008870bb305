import json

import numpy as np
import pytest
from typer.testing import CliRunner

from service.cli import app
from tests.dashboard.models import hostile
from tests.service import models
from tests.service.harness import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("cli") / "data")
    try:
        bf16 = {"reduce_fp32_to_bf16": True}
        server.client.optimize(models.dense(), bf16, samples=np.array(models.ROW), name="dense")
        server.client.optimize(hostile(), bf16, name="hostile")
        for name in ("lookup", "containers"):
            server.client.optimize(getattr(models, name)(), name=name)
        yield server
    finally:
        server.stop()


@pytest.fixture
def cli(server, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, exit_code=0, **keywords):
        environment = {"NARROWCAST_URL": server.url, "NARROWCAST_KEY": None, "FORCE_COLOR": None}
        result = CliRunner(env=environment).invoke(
            app, list(map(str, arguments)), catch_exceptions=False, **keywords
        )
        assert result.exit_code == exit_code, result.output
        return result

    return run


@pytest.fixture
def cli_json(cli):
    return lambda *arguments, **keywords: json.loads(cli(*arguments, "--json", **keywords).stdout)
