"""The task of docs/internals/extending.md, run as it is printed: one file, and one line in a list."""

import os
import re

from tests.engine.text.folders import write_folder
from tests.service.harness import ROOT, Server

PAGE = (ROOT / "docs/internals/extending.md").read_text()
# Python imports sitecustomize in every process, so the server and its builds all see the longer list.
LISTING = "from engine.tasks import TASKS\nfrom repeats import REPEATS\nTASKS.append(REPEATS)\n"


def test_a_new_task_gets_its_route_access_rule_metrics_and_listing(tmp_path):
    (tmp_path / "repeats.py").write_text(re.search(r"## A task\n.*?```python\n(.*?)```", PAGE, re.S)[1])
    (tmp_path / "sitecustomize.py").write_text(LISTING)
    write_folder(tmp_path / "model")
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
        "NARROWCAST_API_KEYS": "full",
        "NARROWCAST_INFER_KEYS": "infer",
    }
    server = Server(tmp_path / "data", env=environment, wrapper=[], key="full")
    try:
        assert "repeats" in server.client.optimize(tmp_path / "model", name="mine").text.tasks
        body = {"input": ["a cat", "What is 6 times 7?", "a cat"], "least_cosine": 0.9999}
        reply = server.http.post("/v1/repeats", json=body, headers={"authorization": "Bearer infer"}).json()
        assert (reply["repeats"], reply["model"]) == ([2], "mine")
        assert server.metric("requests_total", route="/v1/repeats", model="mine", outcome="ok") == 1
        assert "/v1/repeats" in [task["route"] for task in server.http.get("/tasks").json()["tasks"]]
        assert "/v1/repeats" in server.http.get("/openapi.json").json()["paths"]
    finally:
        server.stop()
