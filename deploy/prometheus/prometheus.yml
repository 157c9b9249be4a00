# Scrapes the pool of deploy/kubernetes. Merge it into your own configuration.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: gradmill-api
    # A file that holds GRADMILL_METRICS_KEY.
    authorization: {credentials_file: /etc/prometheus/gradmill-metrics-key}
    dns_sd_configs:
      - {names: [api-pods.gradmill.svc.cluster.local], type: A, port: 8000}
  - job_name: gradmill-worker
    dns_sd_configs:
      - {names: [worker-pods.gradmill.svc.cluster.local], type: A, port: 9100}
