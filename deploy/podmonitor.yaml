# For the Prometheus Operator, which ignores the DaemonSet's annotations.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: hsatrace
  namespace: hsatrace
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: hsatrace
  podMetricsEndpoints:
    - port: metrics
      # Keeps each workload's pod, namespace and container.
      honorLabels: true
