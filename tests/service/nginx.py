"""deploy/nginx/nginx.conf on loopback, changed only in its addresses and paths."""

import os
import re
import subprocess
from contextlib import contextmanager

from tests.service.harness import ROOT, wait_for
from tests.service.seaweed import answers, free_ports


@contextmanager
def proxy_to(ports, folder):
    (port,) = free_ports(1)
    text = (ROOT / "deploy/nginx/nginx.conf").read_text().replace("/tmp/", f"{folder}/")
    text = re.sub(r"resolver .*", "", text).replace("listen 8080", f"listen 127.0.0.1:{port}")
    for number, replica in enumerate(ports, 1):
        text = text.replace(f"replica-{number}:8000 resolve", f"127.0.0.1:{replica}")
    (folder / "nginx.conf").write_text(text)
    # As root, its workers would become nobody, who cannot enter the test's folder.
    settings = "daemon off;" + " user root;" * (os.getuid() == 0)
    with subprocess.Popen(["nginx", "-c", folder / "nginx.conf", "-e", "stderr", "-g", settings]) as nginx:
        try:
            url = f"http://127.0.0.1:{port}"
            wait_for(lambda: nginx.poll() is not None or answers(f"{url}/health/ready"))
            assert nginx.poll() is None
            yield url
        finally:
            nginx.terminate()
