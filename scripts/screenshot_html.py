"""Takes a screenshot of the demo recording's HTML report.

The recording has no stacks and lasts 3 ms, so callers and times are synthesized.
"""

import json
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.browser import open_page, save_screenshot, start_browser
from tests.tool import PROGRAM

_CALLERS = {
    "lookup": ("serve handle_get", "serve handle_get", "serve handle_batch read_keys", "serve handle_put"),
    "insert": ("serve handle_put", "serve handle_put", "replay_log apply"),
    "scan": ("serve handle_range", "compact merge_runs"),
}
_BUCKET_COUNT, _BUCKET_SECONDS = 60, 0.1
_BUCKETS_BY_SYMBOL = {"insert": range(36, 48)}

arguments = shlex.split("mem -e mem-loads -g -i synthetic.data --binary kvstore --format json")
per_sample_options = shlex.split("--by symbol,level,time --time-quantum 0.000001")
rng = random.Random(1)
recording = Path(__file__).with_name("demo_recording")
report = json.loads(subprocess.check_output([*PROGRAM, *arguments, *per_sample_options], cwd=recording))
(event,) = report["events"]
for index, row in enumerate(event["rows"]):
    keys = row["keys"]
    callers = _CALLERS.get(keys["symbol"], ("serve read_request",))
    keys["stack"] = ["main", *callers[index % len(callers)].split(), keys["symbol"]]
    keys["time"] = rng.choice(_BUCKETS_BY_SYMBOL.get(keys["symbol"], range(_BUCKET_COUNT))) * _BUCKET_SECONDS
event["trust"]["incomplete_stacks"] = None
report |= {"default_keys": True, "notes": ["A synthetic recording: no CPU measured these numbers."]}
report["time_quantum"] = _BUCKET_SECONDS
report["duration"] = report["measured_time"] = _BUCKET_COUNT * _BUCKET_SECONDS
report["host"] = dict.fromkeys(report["host"])
default_report = json.loads(subprocess.check_output([*PROGRAM, *arguments], cwd=recording))
event["traits"] = default_report["events"][0]["traits"]

with tempfile.TemporaryDirectory() as directory, start_browser() as browser:
    report_path, html_path = Path(directory, "report.json"), Path(directory, "report.html")
    report_path.write_text(json.dumps(report))
    subprocess.run([*PROGRAM, "show", report_path, "-o", html_path], check=True)
    open_page(browser, html_path)
    save_screenshot(browser, sys.argv[1])
