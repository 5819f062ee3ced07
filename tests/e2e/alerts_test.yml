# For `promtool test rules`. Each series has a value for each 15 s.
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - name: waits of a minute or four page nobody, and a hang does
    interval: 15s
    input_series:
      - series: hsatrace_hung_processes{hostname="a", gpu_id="1"}
        values: 0x3 1x3 0x3 1x15 0x3 1x40
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[13m])
        eval_time: 12m45s
        exp_samples: []
      - expr: count(ALERTS{alertname="GpuProcessHung", alertstate="firing"})
        eval_time: 13m15s
        exp_samples: [{labels: "{}", value: 1}]
  - name: only a GPU that was sampled is called idle
    interval: 15s
    input_series:
      - {series: 'hsatrace_vram_bytes{job_id="idle"}', values: 2000000000x300}
      - {series: 'hsatrace_busy_seconds_total{job_id="idle"}', values: 0x300}
      - {series: 'hsatrace_sampled_seconds_total{job_id="idle"}', values: 0+15x300}
      - {series: 'hsatrace_vram_bytes{job_id="no longer sampled"}', values: 2000000000x300}
      - {series: 'hsatrace_busy_seconds_total{job_id="no longer sampled"}', values: 5x300}
      - {series: 'hsatrace_sampled_seconds_total{job_id="no longer sampled"}', values: 9x300}
    promql_expr_test:
      - expr: count by (job_id) (ALERTS{alertname="GpuHeldIdle", alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{job_id="idle"}', value: 1}]
  - name: a daemon that is down or blind is told of, under any job's name
    interval: 15s
    input_series:
      - {series: 'up{job="kubernetes-pods", instance="a"}', values: 1x3 0x60}
      - {series: 'hsatrace_build_info{job="kubernetes-pods", instance="a"}', values: 1x3}
      - {series: 'up{job="kubernetes-pods", instance="another program"}', values: 0x64}
      - {series: 'hsatrace_last_turn_age_seconds{hostname="b"}', values: 0+15x64}
      - {series: 'hsatrace_seeing_opens{hostname="b"}', values: 0x64}
      - {series: 'hsatrace_watching_events{hostname="b"}', values: 0x64}
      - {series: 'hsatrace_processes{hostname="b"}', values: 1x64}
      - {series: 'hsatrace_watching_events{hostname="unused"}', values: 0x64}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="HsatraceDown"}', value: 1}
          - {labels: '{alertname="HsatraceHeldUp"}', value: 1}
          - {labels: '{alertname="HsatraceMissingOpens"}', value: 1}
          - {labels: '{alertname="HsatraceMissingEvents"}', value: 1}
  - name: a hang's alert and a fault's quote no other job's or GPU's incident
    interval: 15s
    input_series:
      - {series: 'hsatrace_hung_processes{hostname="a", gpu_id="1", job_user="al", job_id="5"}', values: 1x40}
      - {series: 'hsatrace_gpu_events_total{hostname="a", gpu_id="2", event="reset"}', values: 0x20 1x20}
      - series: >-
          hsatrace_incident_timestamp_seconds{hostname="a", gpu_id="1", pid="7", job_user="al", job_id="5",
          cause="hang", kernel="nccl"}
        values: 1x40
      - series: >-
          hsatrace_incident_timestamp_seconds{hostname="a", gpu_id="1", pid="8", job_user="al", job_id="6", cause="hang"}
        values: 2x40
      - series: hsatrace_incident_timestamp_seconds{hostname="a", gpu_id="2", pid="9", cause="fault"}
        values: 3x40
    alert_rule_test:
      - alertname: GpuProcessHung
        eval_time: 7m
        exp_alerts:
          - exp_labels: {hostname: a, gpu_id: "1", job_user: al, job_id: "5", severity: critical}
            exp_annotations:
              summary: Work has stopped on GPU 1 of a
              description: "Pid 7 of al: hang, kernel nccl. Run `hsatrace stuck` or `hsatrace incidents` there."
      - alertname: GpuFaultOrReset
        eval_time: 7m
        exp_alerts:
          - exp_labels: {hostname: a, gpu_id: "2", event: reset, severity: critical}
            exp_annotations:
              summary: GPU 2 of a reported a reset
              description: Run `hsatrace incidents` there.
  - name: a crash's alert has its kernel and its line, and not another machine's
    interval: 15s
    input_series:
      - {series: 'hsatrace_crashes_total{hostname="a"}', values: 0x3 1x8}
      - series: >-
          hsatrace_incident_timestamp_seconds{hostname="a", pid="7", job_user="al", cause="fault",
          kernel="gemm", line="step (train.py:9)"}
        values: _x4 50x8
      - series: hsatrace_incident_timestamp_seconds{hostname="b", pid="8", job_user="bo", cause="low-memory"}
        values: _x4 50x8
    alert_rule_test:
      - alertname: GpuProcessCrashed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {hostname: a, severity: warning}
            exp_annotations:
              summary: A GPU process crashed on a
              description: "Pid 7 of al: fault, kernel gemm, in step (train.py:9). Run `hsatrace incidents` there."
    promql_expr_test:
      - expr: count by (pid) (ALERTS{alertname="GpuProcessOutOfMemory"})
        eval_time: 2m
        exp_samples: [{labels: '{pid="8"}', value: 1}]
