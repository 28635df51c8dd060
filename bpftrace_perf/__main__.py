from bpftrace_perf.cli import main

main()
