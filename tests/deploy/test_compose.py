import json
import os
import re
from functools import cache
from pathlib import Path

import pytest
import yaml

from service.errors import Forbidden, Unauthorized
from service.http.access import Access
from service.storage.privacy import with_stored_keys
from tests.deploy.tools import ROOT, run

CLUSTER = {"replica-1", "replica-2", "proxy", "seaweedfs", "create-bucket"}


@cache
def services(*profiles):
    flags = [f"--profile={profile}" for profile in profiles]
    resolved = run("docker-compose", *flags, "config", "--format=json", env={"PATH": os.environ["PATH"]})
    return json.loads(resolved)["services"]


@pytest.mark.parametrize(
    ("profiles", "added"),
    [((), set()), (("monitoring",), {"prometheus", "grafana"}), (("cluster",), CLUSTER)],
    ids=["plain", "monitoring", "cluster"],
)
def test_a_profile_publishes_on_loopback_and_mounts_what_exists(profiles, added):
    assert set(services(*profiles)) == {"narrowcast", *added}
    for service in services(*profiles).values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(
            Path(mount["source"]).exists() for mount in service.get("volumes", []) if mount["type"] == "bind"
        )


@pytest.mark.parametrize("name", ["narrowcast", "replica-1", "replica-2"])
def test_a_server_starts_with_keys_of_which_prometheus_has_the_lesser(settings_in_container, tmp_path, name):
    service = services("cluster")[name]
    settings = settings_in_container(service["environment"])
    assert [mount["target"] for mount in service["volumes"]] == [
        str(settings.data_dir),
        str(settings.keys_dir),
    ]
    assert int(service["stop_grace_period"].removesuffix("s")) > settings.drain_timeout_seconds

    (scrape,) = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())["scrape_configs"]
    target = f"{name}:{settings.port}"
    assert target in scrape["static_configs"][0]["targets"]
    assert service["volumes"][1]["source"] in {
        mount["source"]
        for mount in services("monitoring")["prometheus"]["volumes"]
        if mount["target"] == "/keys"
    }

    access = Access(with_stored_keys(settings.model_copy(update={"keys_dir": tmp_path})))
    key_file = tmp_path / Path(scrape["authorization"]["credentials_file"]).relative_to(settings.keys_dir)
    scraping = {b"host": target.encode(), b"authorization": b"Bearer " + key_file.read_bytes().strip()}
    access.check("GET", "/metrics", scraping)
    with pytest.raises(Forbidden):
        access.check("POST", "/optimize", scraping)
    with pytest.raises(Unauthorized):
        access.check("GET", "/metrics", {b"host": b"127.0.0.1:8000"})


def test_the_proxy_streams_the_routes_that_take_a_model_and_no_others():
    proxy = (ROOT / "deploy/nginx/nginx.conf").read_text()
    (streamed,) = re.findall(r"location ~ (\S+) \{[^}]*proxy_request_buffering off", proxy)
    paths = yaml.load((ROOT / "openapi/openapi.yaml").read_text(), yaml.CSafeLoader)["paths"]
    bodies = {path: str(methods.get("post", {}).get("requestBody")) for path, methods in paths.items()}
    uploads = [path for path, body in bodies.items() if "multipart/form-data" in body]
    assert [path for path in paths if re.search(streamed, path)] == uploads
