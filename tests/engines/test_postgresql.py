"""`offcpu` against PostgreSQL's own account of its waits, under pgbench with contended rows."""

import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests.tool import TIMEOUT_S, Tool, start_process, wait_until

NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
CLIENT_COUNT = 8
DURATION_S = 10
# The commit of a large row waits for the WAL.
TRANSACTION = r"""
\set id random(1, 2)
BEGIN;
UPDATE counters SET value = value + 1 WHERE id = :id;
\sleep 2 ms
COMMIT;
INSERT INTO events SELECT repeat('x', 1000) FROM generate_series(1, 50);
\sleep 1 ms
"""
SAMPLER = f"""
CREATE TEMPORARY TABLE samples (category text);
DO $$ DECLARE end_time timestamptz := clock_timestamp() + '{DURATION_S} s'; BEGIN
  WHILE clock_timestamp() < end_time LOOP
    PERFORM pg_stat_clear_snapshot(), pg_sleep(0.002 + random() * 0.004);
    INSERT INTO samples SELECT CASE WHEN wait_event ILIKE 'wal%' THEN 'WAL' ELSE wait_event_type END
      FROM pg_stat_activity WHERE application_name = 'pgbench';
  END LOOP;
END $$;
SELECT category, count(*) FROM samples GROUP BY 1;
"""
CATEGORY_BY_FUNCTION = {"ProcSleep": "Lock", "XLogFlush": "WAL", "secure_read": "Client"}


def compute_shares(amounts):
    total = sum(amounts[category] for category in CATEGORY_BY_FUNCTION.values())
    return {category: amounts[category] / total for category in CATEGORY_BY_FUNCTION.values()}


@pytest.mark.full
def test_wait_shares_agree_with_pg_stat_activity(needs_root):
    binaries = max(Path("/usr/lib/postgresql").glob("*/bin"))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        Path(directory).chmod(0o777)
        data_directory, script = Path(directory, "data"), Path(directory, "transaction.sql")
        script.write_text(TRANSACTION)
        initdb = *NOBODY, binaries / "initdb", "--no-sync", "-U", "postgres", data_directory
        subprocess.run(initdb, check=True, capture_output=True, cwd=directory)
        connection = "-h", directory, "-U", "postgres"

        def run_sql(text):
            command = binaries / "psql", *connection, "-qAt", "-v", "ON_ERROR_STOP=1"
            return subprocess.check_output(command, input=text, text=True, timeout=TIMEOUT_S)

        server = *NOBODY, binaries / "postgres", "-D", data_directory, "-k", directory, "-h", ""
        with start_process(*server, cwd=directory, stderr=subprocess.DEVNULL) as postgres:
            wait_until(lambda: not subprocess.run([binaries / "pg_isready", "-q", *connection]).returncode)
            run_sql(
                "CREATE TABLE events (text text); CREATE TABLE counters AS SELECT generate_series(1, 2) id, 0 AS value"
            )
            with start_process(
                binaries / "pgbench", *connection, "-nf", script, "-c", CLIENT_COUNT, "-T", 600, "postgres"
            ):
                query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench'"
                wait_until(lambda: len(run_sql(query).split()) == CLIENT_COUNT)
                tool, pids = Tool("bpf"), ",".join(run_sql(query).split())
                sampler = binaries / "psql", *connection, "-qAt", "-c", SAMPLER
                result = tool.run("offcpu", "--format", "json", "-p", pids, "--", *sampler)
            postgres.terminate()
            postgres.wait(TIMEOUT_S)
    expected = Counter(
        {line.split("|")[0]: int(line.split("|")[1]) for line in result.stderr.splitlines() if "|" in line}
    )
    actual = Counter()
    for row in tool.parse_report(result).event["rows"]:
        for function in CATEGORY_BY_FUNCTION.keys() & row["keys"]["stack"]:
            actual[CATEGORY_BY_FUNCTION[function]] += row["period"]
    print("offcpu:", compute_shares(actual), "pg_stat_activity:", compute_shares(expected))
    assert compute_shares(actual) == pytest.approx(compute_shares(expected), abs=0.05)
