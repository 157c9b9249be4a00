# Every API process reports the same queue, so those figures are combined with max or min.
# A counter appears with its first event, which increase() cannot see: `unless ... offset` does.
groups:
  - name: gradmill
    rules:
      - alert: GradmillNotServing
        expr: >-
          absent(gradmill_queue_up)
          or max(gradmill_queue_up) == 0
          or max(gradmill_queue_workers) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No API answers, Redis cannot be reached, or no worker is alive.
      - alert: GradmillJobsWaiting
        expr: max(gradmill_queue_oldest_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Jobs wait over a minute for a worker. Add workers.
      - alert: GradmillRefusingWork
        expr: sum by (code) (rate(gradmill_api_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests get 429. Their error names the store or the buffer that is full.
      - alert: GradmillRecordsPilingUp
        expr: >-
          max by (store) (gradmill_store_entries{store=~"asks|results"}) > 1000
          and max by (store) (deriv(gradmill_store_entries[30m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A client asks and never tells, or submits jobs and never fetches them.
      - alert: GradmillWorkersDying
        expr: sum(increase(gradmill_worker_redeliveries_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs were taken over from a dead worker. Check its memory limit.
      - alert: GradmillInternalError
        expr: >-
          sum(
            increase(gradmill_worker_jobs_total{outcome="internal_error"}[15m]) > 0
            or gradmill_worker_jobs_total{outcome="internal_error"}
              unless gradmill_worker_jobs_total{outcome="internal_error"} offset 15m
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: A job met a bug. The worker's log has the traceback.
