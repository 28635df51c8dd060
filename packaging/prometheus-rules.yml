# Examples. They expect the scrape job to be named bpftrace-perf, and intervals of a minute or less.
groups:
  - name: bpftrace-perf
    rules:
      - record: unit:bpftrace_perf_cpu_seconds:rate5m
        expr: sum by (instance, unit) (rate(bpftrace_perf_cgroup_cpu_seconds_total[5m]))
      - record: symbol:bpftrace_perf_cpu_seconds:share5m
        expr: |
          sum by (symbol) (rate(bpftrace_perf_symbol_cpu_seconds_total[5m]))
            / scalar(sum(rate(bpftrace_perf_cpu_seconds_total[5m])))
      - record: level:bpftrace_perf_wait_cycles:share5m
        expr: |
          sum by (instance, event, op, level) (rate(bpftrace_perf_level_wait_cycles_total{view="mem"}[5m]))
            / on (instance, event, op) group_left
          rate(bpftrace_perf_wait_cycles_total{view="mem"}[5m])
      - record: instance:bpftrace_perf_latency_cycles:p99_5m
        expr: |
          histogram_quantile(0.99,
            sum by (instance, event, op, le) (rate(bpftrace_perf_latency_cycles_bucket{view="mem"}[5m])))
      - record: instance:bpftrace_perf_mispredictions:ratio5m
        expr: |
          rate(bpftrace_perf_mispredicted_branch_weight_total[5m])
            / rate(bpftrace_perf_judged_branch_weight_total[5m])

      - alert: ProfilerDown
        expr: up{job="bpftrace-perf"} == 0
        for: 10m
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
      - alert: ProfilerStalled
        expr: changes(bpftrace_perf_agent_intervals_total[10m]) == 0
        for: 10m
        annotations:
          summary: "The agent on {{ $labels.instance }} answers, but finishes no intervals."
      - alert: ProfilerLosesSamples
        expr: |
          sum without (cause) (rate(bpftrace_perf_lost_samples_total[10m]))
            > 0.01 * rate(bpftrace_perf_samples_total[10m])
        for: 10m
        annotations:
          summary: "The agent on {{ $labels.instance }} loses more than one sample for each 100 that it keeps."
      - alert: ProfilerOverBudget
        expr: avg_over_time(bpftrace_perf_agent_cost_share[10m]) > bpftrace_perf_agent_budget_share
        for: 10m
        annotations:
          summary: "The agent on {{ $labels.instance }} costs more than its budget."
      - alert: ProfilerCannotWriteHistory
        expr: increase(bpftrace_perf_agent_history_errors_total[10m]) > 0
        annotations:
          summary: "The agent on {{ $labels.instance }} is losing history; its disk may be full."
