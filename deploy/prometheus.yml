# Each daemon needs `web.listen-address = ":9847"` to be reached from another host.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - leakwatch.rules.yml

scrape_configs:
  - job_name: leakwatch
    static_configs:
      - targets: ["127.0.0.1:9847"]
