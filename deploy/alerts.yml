# Prometheus alert rules for `hsatrace daemon`.
groups:
  - name: hsatrace-workloads
    rules:
      # Ranks wait for one another through a checkpoint. PyTorch gives up after ten minutes.
      - alert: GpuProcessHung
        expr: hsatrace_hung_processes > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Work has stopped on GPU {{ $labels.gpu_id }} of {{ $labels.hostname }}"
          description: >-
            {{- range printf "topk(3, hsatrace_incident_timestamp_seconds{hostname=%q, gpu_id=%q, job_user=%q, job_id=%q, pod=%q, cause='hang'})"
            $labels.hostname $labels.gpu_id $labels.job_user $labels.job_id $labels.pod | query -}}
            Pid {{ .Labels.pid }} of {{ .Labels.job_user }}: {{ .Labels.cause }}
            {{- with .Labels.kernel }}, kernel {{ . }}{{ end }}{{ with .Labels.line }}, in {{ . }}{{ end }}.
            {{ end }}Run `hsatrace stuck` or `hsatrace incidents` there.
      - alert: GpuFaultOrReset
        expr: increase(hsatrace_gpu_events_total{event=~"fault|reset"}[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu_id }} of {{ $labels.hostname }} reported a {{ $labels.event }}"
          description: >-
            {{- range printf "topk(3, hsatrace_incident_timestamp_seconds{hostname=%q, gpu_id=%q, cause=%q, pid!=''} > time() - 660)"
            $labels.hostname $labels.gpu_id $labels.event | query -}}
            Pid {{ .Labels.pid }} of {{ .Labels.job_user }}: {{ .Labels.cause }}
            {{- with .Labels.kernel }}, kernel {{ . }}{{ end }}{{ with .Labels.line }}, in {{ . }}{{ end }}.
            {{ end }}Run `hsatrace incidents` there.
      - alert: GpuProcessCrashed
        expr: increase(hsatrace_crashes_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A GPU process crashed on {{ $labels.hostname }}"
          description: >-
            {{- range printf "topk(3, hsatrace_incident_timestamp_seconds{hostname=%q, cause=~'crash|fault|out-of-memory'} > time() - 660)" $labels.hostname | query -}}
            Pid {{ .Labels.pid }} of {{ .Labels.job_user }}: {{ .Labels.cause }}
            {{- with .Labels.kernel }}, kernel {{ . }}{{ end }}{{ with .Labels.line }}, in {{ . }}{{ end }}.
            {{ end }}Run `hsatrace incidents` there.
      - alert: GpuProcessOutOfMemory
        expr: time() - hsatrace_incident_timestamp_seconds{cause=~"out-of-memory|low-memory"} < 600
        labels:
          severity: warning
        annotations:
          summary: "Pid {{ $labels.pid }} of {{ $labels.job_user }} ended on {{ $labels.hostname }}: {{ $labels.cause }}"
          description: "Run `hsatrace incidents` there."
      - alert: GpuHeldIdle
        expr: >-
          hsatrace_vram_bytes > 2^30 and rate(hsatrace_busy_seconds_total[10m]) < 0.01
          unless rate(hsatrace_sampled_seconds_total[10m]) < 0.5
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.job_user }} holds GPU {{ $labels.gpu_id }} of {{ $labels.hostname }} and does not use it"
  - name: hsatrace-daemon
    rules:
      # Under another job's name, a daemon is known by what it has served before.
      - alert: HsatraceDown
        expr: >-
          up{job="hsatrace"} == 0
          or up == 0 and on (job, instance) max_over_time(hsatrace_build_info[1d])
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is not being audited"
      - alert: HsatraceHeldUp
        expr: hsatrace_last_turn_age_seconds > 30
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The daemon on {{ $labels.hostname }} has stopped polling, and sees no hang"
      - alert: HsatraceMissingOpens
        expr: hsatrace_seeing_opens == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The daemon on {{ $labels.hostname }} may miss brief processes; its log says why"
      # A GPU that can be partitioned is watched only while it is in use.
      - alert: HsatraceMissingEvents
        expr: hsatrace_watching_events == 0 and on (hostname) hsatrace_processes > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The daemon on {{ $labels.hostname }} cannot see GPU faults; its log says why"
      - alert: HsatraceAuditLogFailing
        expr: hsatrace_audit_failing > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The audit log of {{ $labels.hostname }} cannot be written; its disk may be full"
      - alert: HsatraceLosingRecords
        expr: increase(hsatrace_losses_total[10m]) > 0 or increase(hsatrace_otlp_dropped_events_total[10m]) > 0
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "The daemon on {{ $labels.hostname }} keeps losing records"
      - alert: HsatraceConfigStale
        expr: hsatrace_config_stale > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The daemon on {{ $labels.hostname }} refused its new config; its log names the line"
