# promtool test rules leakwatch.rules.test.yml
rule_files: [leakwatch.rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'leakwatch_job_leak_suspected{instance="a",job_id="slurm-7"}', values: "0 1x20"}
      - {series: 'leakwatch_job_leak_suspected{instance="b",job_id="slurm-7"}', values: "0x21"}
      - {series: 'leakwatch_job_limit_alert{instance="a",job_id="slurm-7"}', values: "0 1x20"}
      - {series: 'leakwatch_job_limit_alert{instance="b",job_id="slurm-7"}', values: "0x21"}
      - {series: 'leakwatch_job_growth_bytes_per_second{instance="a",job_id="slurm-7"}', values: "2097152x21"}
      - {series: 'leakwatch_job_growth_bytes_per_second{instance="b",job_id="slurm-7"}', values: "1000x21"}
      - {series: 'leakwatch_job_seconds_to_limit{instance="a",job_id="slurm-7"}', values: "3900-60x21"}
      - {series: 'leakwatch_job_seconds_to_limit{instance="b",job_id="slurm-7"}', values: "100x21"}
      - {series: 'leakwatch_job_answer_info{instance="a",job_id="slurm-7",holder="",kept_at="",site="model.py:43"}', values: "1x21"}
      - {series: 'leakwatch_site_growth_bytes_per_second{instance="a",job_id="slurm-7",kind="heap",site="data.py:9"}', values: "10x21"}
      - {series: 'leakwatch_site_growth_bytes_per_second{instance="a",job_id="slurm-7",kind="tensors",site="eval.py:5"}', values: "90x21"}
      - {series: 'leakwatch_job_gpu_leak_suspected{instance="a",job_id="slurm-7"}', values: "1x21"}
      - {series: 'leakwatch_job_gpu_growth_bytes_per_second{instance="a",job_id="slurm-7"}', values: "1024x21"}
      - {series: 'leakwatch_job_oom_kill_timestamp_seconds{instance="c",job_id="pod-1",site="train.py:8"}', values: "1x21"}
      - {series: 'leakwatch_probe_up{instance="b",probe="malloc"}', values: "0x21"}
      - {series: 'leakwatch_gpu_up{instance="b"}', values: "0x21"}
      - {series: 'leakwatch_process_memory_bytes{instance="a",job_id="slurm-7",pid="11",type="anonymous"}', values: "0+60x21"}
      - {series: 'leakwatch_process_memory_bytes{instance="b",job_id="slurm-7",pid="12",type="anonymous"}', values: "0+600x21"}
    alert_rule_test:
      - {eval_time: 0m, alertname: LeakSuspected}
      - eval_time: 2m
        alertname: LeakSuspected
        exp_alerts:
          - exp_labels: {instance: a, job_id: slurm-7, severity: info}
            exp_annotations: {summary: "slurm-7 on a may be leaking 2MiB/s at model.py:43"}
      - {eval_time: 2m, alertname: OutOfMemoryWithinTheHour}
      - eval_time: 10m
        alertname: OutOfMemoryWithinTheHour
        exp_alerts:
          - exp_labels: {instance: a, job_id: slurm-7, severity: critical}
            exp_annotations: {summary: "slurm-7 on a runs out of memory in 55m 0s, growing at model.py:43"}
      - eval_time: 2m
        alertname: GpuLeakSuspected
        exp_alerts:
          - exp_labels: {instance: a, job_id: slurm-7, severity: warning}
            exp_annotations: {summary: "slurm-7 on a leaks 1kiB/s of GPU memory at eval.py:5"}
      - eval_time: 2m
        alertname: JobOomKilled
        exp_alerts:
          - exp_labels: {instance: c, job_id: pod-1, site: "train.py:8", severity: critical}
            exp_annotations: {summary: "pod-1 on c was OOM-killed; it grew at train.py:8. See `leakwatch reports pod-1`"}
      # A host that never had a GPU is not degraded.
      - eval_time: 15m
        alertname: LeakwatchDegraded
        exp_alerts:
          - exp_labels: {instance: b, probe: malloc, cause: its malloc probes are not attached, severity: warning}
            exp_annotations:
              summary: "leakwatch on b is degraded: its malloc probes are not attached. Run `leakwatch doctor` there"
    promql_expr_test:
      - expr: job_id:leakwatch_job_growth_bytes_per_second:sum
        eval_time: 15m
        exp_samples:
          - {labels: 'job_id:leakwatch_job_growth_bytes_per_second:sum{job_id="slurm-7"}', value: 2098152}
      - expr: round(job_id:leakwatch_process_memory_bytes:top1_deriv10m)
        eval_time: 15m
        exp_samples:
          - {labels: '{instance="b",job_id="slurm-7",pid="12",type="anonymous"}', value: 10}

  - name: suspicion alone pages nobody, and a summary leads with what is known of the holder
    interval: 1m
    input_series:
      - {series: 'leakwatch_job_leak_suspected{instance="a",job_id="epochs"}', values: "1x3"}
      - {series: 'leakwatch_job_growth_bytes_per_second{instance="a",job_id="epochs"}', values: "1024x3"}
      - {series: 'leakwatch_job_seconds_to_limit{instance="a",job_id="epochs"}', values: "1800x3"}
      - {series: 'leakwatch_job_limit_alert{instance="a",job_id="epochs"}', values: "0x3"}
      - {series: 'leakwatch_job_answer_info{instance="a",job_id="epochs",holder="main: cache",kept_at="",site=""}', values: "1x3"}
      - {series: 'leakwatch_job_limit_alert{instance="a",job_id="tree"}', values: "1x3"}
      - {series: 'leakwatch_job_seconds_to_limit{instance="a",job_id="tree"}', values: "600x3"}
      - {series: 'leakwatch_job_answer_info{instance="a",job_id="tree",holder="main: model.H",kept_at="model.py:45",site="model.py:43"}', values: "1x3"}
      - {series: 'leakwatch_site_growth_bytes_per_second{instance="a",job_id="tree",kind="heap",site="data.py:9"}', values: "10x3"}
      # Unconfirmed, and so in no alert.
      - {series: 'leakwatch_site_growth_bytes_per_second{instance="a",job_id="tooth",kind="heap",site="data.py:9"}', values: "10x3"}
      - {series: 'leakwatch_job_limit_alert{instance="a",job_id="tooth"}', values: "1x3"}
      - {series: 'leakwatch_job_answer_info{instance="a",job_id="tooth",holder="",kept_at="",site=""}', values: "1x3"}
    alert_rule_test:
      - eval_time: 2m
        alertname: LeakSuspected
        exp_alerts:
          - exp_labels: {instance: a, job_id: epochs, severity: info}
            exp_annotations: {summary: "main: cache grows: epochs on a may be leaking 1kiB/s at a line that is not known yet"}
      - eval_time: 2m
        alertname: OutOfMemoryWithinTheHour
        exp_alerts:
          - exp_labels: {instance: a, job_id: tree, severity: critical}
            exp_annotations:
              summary: "main: model.H grows, kept at model.py:45: tree on a runs out of memory in 10m 0s, growing at model.py:43"
          - exp_labels: {instance: a, job_id: tooth, severity: critical}
            exp_annotations: {summary: "tooth on a runs out of memory soon, growing at a line that is not known yet"}

  - name: a peak near the limit warns, though the job is level again
    interval: 1m
    input_series:
      - {series: 'leakwatch_job_peak_limit_ratio{instance="a",job_id="checkpoints"}', values: "0.5 0.94 0.94"}
      - {series: 'leakwatch_job_peak_limit_ratio{instance="a",job_id="roomy"}', values: "0.6x2"}
    alert_rule_test:
      - eval_time: 2m
        alertname: PeakNearLimit
        exp_alerts:
          - exp_labels: {instance: a, job_id: checkpoints, severity: warning}
            exp_annotations: {summary: "checkpoints on a has peaked at 94% of its memory limit. `leakwatch inspect` names the lines"}
