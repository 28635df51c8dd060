"""`top` tests that need a PMU, system-wide sampling or a sysctl."""

import json
from collections import Counter

from tests.lab.data_sources import L3_LOAD
from tests.lab.script import Sample, SymbolAddress, pack_weights
from tests.lab.views import get_only_event, sum_by_key


def test_mem_intervals_sum_to_total(guest, views):
    samples = [
        Sample(ip=SymbolAddress("lookup", 4), period=100, weight=pack_weights(70), data_src=L3_LOAD)
    ] * 50
    command = guest.emit_command(samples, "--repeat", 4, "--pause", 300)
    lines = views.run_view("top --view mem --format json --interval 0.2", command).splitlines()
    counts = [Counter(sum_by_key(get_only_event(views.parse_report(line)))) for line in lines]
    assert sum(counts, Counter()) == {("lookup", "L3"): 200}
    assert sum(map(bool, counts)) > 1


def test_default_is_system_wide_and_delays_require_accounting(guest):
    sleeper = ["/usr/bin/perl", "-e", "select(undef, undef, undef, 0.2) while 1"]
    with guest.start(sleeper) as older:
        guest.write("/proc/sys/kernel/task_delayacct", "1")
        try:
            call = (
                "top --engine raw -e context-switches --where comm==perl --by pid --format json --interval 1"
            )
            with guest.start_tool(*call.split()) as top:
                top.wait_for_output('"on_cpu": 0.')
                with guest.start(sleeper) as newer:
                    top.wait_for_output('"block_io": 0.0')
                    top.send_signal(2)
                    top.wait()
        finally:
            guest.write("/proc/sys/kernel/task_delayacct", "0")
    waits = [
        delays for line in top.stdout.splitlines() for delays in json.loads(line)["waits"] if delays["on_cpu"]
    ]
    assert {delays["block_io"] for delays in waits if delays["pid"] == older.pid} == {None}
    assert {delays["block_io"] for delays in waits if delays["pid"] == newer.pid} == {0}
