"""A real Prometheus on loopback. scripts/test unpacks Debian's beside the tests' Python."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

from tests.tool import TIMEOUT_S, start_process, wait_until


def find_program(name):
    path = shutil.which(name, path=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    assert path, f"{name} is missing: run scripts/test"
    return path


def run_promtool(*arguments, input=None):
    command = [find_program("promtool"), *arguments]
    result = subprocess.run(command, input=input, capture_output=True, timeout=TIMEOUT_S)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def send_request(port, path, method="GET", authorization=None):
    """Return the HTTP status and body. The status is None if the connection fails."""
    connection = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
    try:
        connection.request(method, path, headers={"Authorization": authorization} if authorization else {})
        response = connection.getresponse()
        return response.status, response.read()
    except ConnectionError:
        return None, b""
    finally:
        connection.close()


@contextmanager
def run_prometheus(target_port, directory, **job_options):
    """After the first successful scrape, yield a function from a PromQL expression to {label values: number}."""
    port, config = find_free_port(), directory / "prometheus.yml"
    job = {"job_name": "bpftrace-perf", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
    config.write_text(
        json.dumps({"global": {"scrape_interval": "250ms"}, "scrape_configs": [job | job_options]})
    )

    def query(expression, *labels):
        status, body = send_request(port, "/api/v1/query?" + urlencode({"query": expression}))
        assert status == 200, body
        results = json.loads(body)["data"]["result"]
        return {
            ",".join(series["metric"].get(label, "") for label in labels): float(series["value"][1])
            for series in results
        }

    options = (
        f"--config.file={config}",
        f"--storage.tsdb.path={directory}/tsdb",
        f"--web.listen-address=127.0.0.1:{port}",
    )
    with start_process(find_program("prometheus"), *options, "--log.level=error", stderr=None) as process:
        wait_until(lambda: process.poll() is not None or send_request(port, "/-/ready")[0] == 200)
        wait_until(lambda: query("up") == {"": 1})
        yield query
