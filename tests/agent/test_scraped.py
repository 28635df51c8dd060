"""The agent samples a process with a known page fault count, and Prometheus and pprof read the result."""

import signal

from tests.agent.prometheus import find_free_port, run_prometheus, run_promtool, send_request
from tests.formats.test_pprof import get_pprof_top
from tests.tool import (
    PAGE_FAULT_OPTIONS,
    PROGRAM,
    read_until,
    send_input,
    start_process,
    wait_for_exit,
    wait_until,
)

BURST_COUNT, FAULTS_PER_BURST = 12, 1001


def test_page_faults_over_many_intervals_add_up_exactly(needs_root, faults, tmp_path, monkeypatch):
    monkeypatch.setenv("PPROF_TMPDIR", str(tmp_path))
    port, steps = find_free_port(), ("hot", FAULTS_PER_BURST, "sleep", 170) * BURST_COUNT
    with start_process(faults, "wait", "ready", *steps, "wait", "done") as target:
        read_until(target.stdout, "ready\n")
        options = "--listen", port, "--dir", tmp_path / "history", "--interval", 0.25, "--by", "cgroup,symbol"
        with start_process(
            *PROGRAM, "agent", "--budget=off", *options, *PAGE_FAULT_OPTIONS, "-p", target.pid
        ) as agent:
            read_until(agent.stderr, "with a report every")
            token_path = tmp_path / "history/token"
            token = token_path.read_text().strip()
            assert send_request(port, "/metrics")[0] == 401
            with run_prometheus(port, tmp_path, authorization={"credentials_file": str(token_path)}) as query:
                send_input(target)
                read_until(target.stdout, "done\n")
                intervals = "bpftrace_perf_agent_intervals_total"
                for _ in range(4):  # until the samples that the kernel buffered have been scraped
                    interval_count = query(intervals)[""]
                    wait_until(lambda interval_count=interval_count: query(intervals)[""] > interval_count)
                by_symbol = query("sum by (symbol) (bpftrace_perf_symbol_events_total)", "symbol")
                assert by_symbol["touch"] == BURST_COUNT * FAULTS_PER_BURST
                for metric_name in ("events", "cgroup_events", "samples"):
                    assert query(f"sum(bpftrace_perf_{metric_name}_total)") == {"": sum(by_symbol.values())}
                assert query('changes(bpftrace_perf_symbol_events_total{symbol="touch"}[5m])')[""] > 1
                assert query("sum(resets(bpftrace_perf_symbol_events_total[5m]))") == {"": 0}
                assert query("sum(bpftrace_perf_lost_samples_total)") == {"": 0}
                assert query("bpftrace_perf_agent_cpu_seconds_total")[""] > 0
                profile = get_pprof_top(
                    f"http://:{token}@127.0.0.1:{port}/debug/pprof/profile?seconds=60", "-symbolize=none"
                )
            assert profile["touch"] == (BURST_COUNT * FAULTS_PER_BURST, BURST_COUNT * FAULTS_PER_BURST)
            run_promtool(
                "check", "metrics", input=send_request(port, "/metrics", authorization=f"Bearer {token}")[1]
            )
            assert send_request(port, "/healthz") == (200, b"ok\n")
            agent.send_signal(signal.SIGTERM)
            assert wait_for_exit(agent).returncode == 0
