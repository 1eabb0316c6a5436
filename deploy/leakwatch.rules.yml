groups:
  - name: leakwatch-alerts
    # The site is looked up for the text, not joined as a label, so an alert stays one alert when it changes.
    rules:
      - alert: LeakSuspected
        expr: leakwatch_job_growth_bytes_per_second and leakwatch_job_leak_suspected == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job_id }} on {{ $labels.instance }} leaks {{ $value | humanize1024 }}B/s at
            {{ with printf `topk(1, leakwatch_site_growth_bytes_per_second{instance=%q,job_id=%q,kind!~"tensors|cache|driver"})` $labels.instance $labels.job_id | query }}{{ . | first | label "site" }}{{ else }}a line that is not known yet{{ end }}
      - alert: OutOfMemoryWithinTheHour
        expr: leakwatch_job_seconds_to_limit < 3600 and leakwatch_job_leak_suspected == 1
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.job_id }} on {{ $labels.instance }} runs out of memory in {{ $value | humanizeDuration }}, growing at
            {{ with printf `topk(1, leakwatch_site_growth_bytes_per_second{instance=%q,job_id=%q,kind!~"tensors|cache|driver"})` $labels.instance $labels.job_id | query }}{{ . | first | label "site" }}{{ else }}a line that is not known yet{{ end }}
      - alert: JobOomKilled
        expr: leakwatch_job_oom_kill_timestamp_seconds
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.job_id }} on {{ $labels.instance }} was OOM-killed; it grew at {{ $labels.site }}.
            See `leakwatch reports {{ $labels.job_id }}`
      - alert: GpuLeakSuspected
        expr: leakwatch_job_gpu_growth_bytes_per_second and leakwatch_job_gpu_leak_suspected == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job_id }} on {{ $labels.instance }} leaks {{ $value | humanize1024 }}B/s of GPU memory at
            {{ with printf `topk(1, leakwatch_site_growth_bytes_per_second{instance=%q,job_id=%q,kind=~"tensors|cache|driver"})` $labels.instance $labels.job_id | query }}{{ . | first | label "site" }}{{ else }}a line that is not known yet{{ end }}
      - alert: LeakwatchDegraded
        expr: >-
          label_replace(up{job="leakwatch"} == 0, "cause", "it does not answer", "", "")
          or label_replace(leakwatch_probe_up == 0, "cause", "its $1 probes are not attached", "probe", "(.*)")
          or label_replace(leakwatch_store_up == 0, "cause", "it cannot save reports", "", "")
          or label_replace(rate(leakwatch_events_lost_total[5m]) > 0, "cause", "it loses events", "", "")
          or label_replace(leakwatch_gpu_up == 0 and max_over_time(leakwatch_gpu_up[1d]) == 1, "cause", "NVML has stopped answering", "", "")
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "leakwatch on {{ $labels.instance }} is degraded: {{ $labels.cause }}. Run `leakwatch doctor` there"

  - name: leakwatch-fleet
    rules:
      - record: job_id:leakwatch_job_memory_bytes:sum
        expr: sum by (job_id) (leakwatch_job_memory_bytes{job_id=~"slurm-.*"})
      - record: job_id:leakwatch_job_growth_bytes_per_second:sum
        expr: sum by (job_id) (leakwatch_job_growth_bytes_per_second{job_id=~"slurm-.*"})
      - record: job_id:leakwatch_job_seconds_to_limit:min
        expr: min by (job_id) (leakwatch_job_seconds_to_limit{job_id=~"slurm-.*"})
      # Its labels `instance` and `pid` name the rank.
      - record: job_id:leakwatch_process_memory_bytes:top1_deriv10m
        expr: topk by (job_id) (1, deriv(leakwatch_process_memory_bytes{job_id=~"slurm-.*",type="anonymous"}[10m]))
