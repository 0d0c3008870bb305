import json
import re
import shutil

import yaml
from prometheus_client.parser import text_string_to_metric_families

from service import errors
from tests.deploy.tools import ROOT, run
from tests.service import models
from tests.service.harness import Server

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/narrowcast.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
(GROUP,) = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
QUERIES = [
    *PANEL_QUERIES,
    *(rule["expr"] for rule in GROUP["rules"]),
    DASHBOARD["templating"]["list"][0]["query"],
]


def test_promtool_accepts_the_configuration_and_its_rules(tmp_path):
    config = shutil.copytree(ROOT / "deploy/prometheus", tmp_path / "prometheus") / "prometheus.yml"
    (tmp_path / "infer-key").write_text("a-key")
    config.write_text(config.read_text().replace("/keys/", f"{tmp_path}/"))
    assert f"{len(GROUP['rules'])} rules found" in run("promtool", "check", "config", config)


def test_alerts_fire_when_they_should_and_only_then():
    assert "SUCCESS" in run("promtool", "test", "rules", "tests/deploy/alerts_test.yml")


def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [
        {
            "record": f"query_{index}",
            "expr": query.replace("$__rate_interval", "1m").replace("$instance", ".*"),
        }
        for index, query in enumerate(PANEL_QUERIES)
    ]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yml")


def test_the_dashboard_uses_the_provisioned_data_source():
    provisioned = yaml.safe_load(
        (ROOT / "deploy/grafana/provisioning/datasources/prometheus.yml").read_text()
    )
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"]} == {
        provisioned["datasources"][0]["uid"]
    }


def test_every_metric_and_label_that_is_queried_exists(tmp_path):
    server = Server(tmp_path / "data")
    try:
        server.optimize(models.dense(), name="dense")
        server.infer("dense", {"x": models.ROW})
        families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    finally:
        server.stop()
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    for query in QUERIES:
        metrics = set(re.findall(r"narrowcast_\w+", query))
        assert metrics <= set(labels), query
        used = re.findall(r"(\w+)(?:=~?|!~|!=)\"", query) + re.findall(
            r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))
        )
        assert set(used) <= {"job", "instance"}.union(*(labels[metric] for metric in metrics)), query


def test_every_outcome_that_is_queried_is_an_error_code():
    codes = {"ok", errors.INTERNAL_ERROR, *(error.code for error in errors.ServiceError.__subclasses__())}
    queried = "|".join(re.findall(r'outcome[=!]+~?"(.*?)"', " ".join(QUERIES)))
    assert set(queried.split("|")) <= codes
