# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a healthy pool raises nothing
    interval: 1m
    input_series:
      - {series: gradmill_queue_up, values: 1+0x120}
      - {series: gradmill_queue_workers, values: 2+0x120}
      - {series: gradmill_queue_oldest_seconds, values: 3+0x120}
      - {series: 'gradmill_api_requests_total{status="200"}', values: 0+100x120}
      - {series: 'gradmill_store_entries{store="asks"}', values: 5000+0x120}
      - {series: 'gradmill_store_entries{store="repeats"}', values: 5000+50x120}
      - {series: gradmill_worker_redeliveries_total, values: 0+0x120}
      - {series: 'gradmill_worker_jobs_total{outcome="internal_error"}', values: 1+0x120}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 2h, exp_samples: []}

  - name: each way of not serving
    interval: 1m
    input_series:
      - {series: gradmill_queue_up, values: 1+0x4 0+0x4 1+0x9 stale}
      - {series: gradmill_queue_workers, values: 2+0x14 0+0x4 stale}
    promql_expr_test:
      - &serving {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 4m, exp_samples: []}
      - {<<: *serving, eval_time: 13m}
      - &down
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{alertname="GradmillNotServing"}', value: 1}]
      - {<<: *down, eval_time: 17m}
      - {<<: *down, eval_time: 30m}

  - name: every other trouble raises its alert
    interval: 1m
    input_series:
      - {series: gradmill_queue_up, values: 1+0x120}
      - {series: gradmill_queue_oldest_seconds, values: 90+0x120}
      - {series: 'gradmill_api_requests_total{status="429",code="queue_full"}', values: 0+5x120}
      - {series: 'gradmill_store_entries{store="asks"}', values: 1000+50x120}
      - {series: gradmill_worker_redeliveries_total, values: 0+0x114 1+0x5}
      # The first error of a worker's life.
      - {series: 'gradmill_worker_jobs_total{outcome="internal_error"}', values: _x115 1+0x5}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="GradmillJobsWaiting"}', value: 1}
          - {labels: '{alertname="GradmillRefusingWork"}', value: 1}
          - {labels: '{alertname="GradmillRecordsPilingUp"}', value: 1}
          - {labels: '{alertname="GradmillWorkersDying"}', value: 1}
          - {labels: '{alertname="GradmillInternalError"}', value: 1}
