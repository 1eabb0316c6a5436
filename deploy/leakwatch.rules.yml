groups:
  - name: leakwatch-alerts
    # The holder and the site are looked up for the text, not joined as labels, so an alert stays one alert when they change.
    rules:
      # Worth a look, but not a page: a healthy job with epochs of hours raises it too.
      - alert: LeakSuspected
        expr: leakwatch_job_growth_bytes_per_second and leakwatch_job_leak_suspected == 1
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $job := printf "instance=%q,job_id=%q" $labels.instance $labels.job_id -}}
            {{ with printf `leakwatch_job_answer_info{%s,holder!=""}` $job | query -}}
            {{ . | first | label "holder" }} grows{{ with . | first | label "kept_at" }}, kept at {{ . }}{{ end }}: {{ end -}}
            {{ $labels.job_id }} on {{ $labels.instance }} may be leaking {{ $value | humanize1024 }}B/s at
            {{ with printf `leakwatch_job_answer_info{%s,site!=""}` $job | query -}}
            {{ . | first | label "site" }}{{ else }}a line that is not known yet{{ end }}
      # An epoch that outgrows all earlier ones raises the alert without a time to the limit.
      - alert: OutOfMemoryWithinTheHour
        expr: leakwatch_job_limit_alert == 1 unless leakwatch_job_seconds_to_limit >= 3600
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $job := printf "instance=%q,job_id=%q" $labels.instance $labels.job_id -}}
            {{ with printf `leakwatch_job_answer_info{%s,holder!=""}` $job | query -}}
            {{ . | first | label "holder" }} grows{{ with . | first | label "kept_at" }}, kept at {{ . }}{{ end }}: {{ end -}}
            {{ $labels.job_id }} on {{ $labels.instance }} runs out of memory
            {{ with printf `leakwatch_job_seconds_to_limit{%s}` $job | query }}in {{ . | first | value | humanizeDuration }}{{ else }}soon{{ end }}, growing at
            {{ with printf `leakwatch_job_answer_info{%s,site!=""}` $job | query -}}
            {{ . | first | label "site" }}{{ else }}a line that is not known yet{{ end }}
      # A peak never falls, so this holds until the job ends.
      - alert: PeakNearLimit
        expr: leakwatch_job_peak_limit_ratio >= 0.9
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job_id }} on {{ $labels.instance }} has peaked at {{ $value | humanizePercentage }} of its memory limit.
            `leakwatch inspect` names the lines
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
