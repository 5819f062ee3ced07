apiVersion: v1
kind: Namespace
metadata:
  name: hsatrace
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hsatrace
  namespace: hsatrace
data:
  hsatrace.toml: |
    # The network policy below holds only where the cluster's network enforces policies.
    [metrics]
    kernel_names = false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hsatrace
  namespace: hsatrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hsatrace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hsatrace
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      hostPID: true
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      nodeSelector:
        feature.node.kubernetes.io/amd-gpu: "true"
      tolerations:
        - operator: Exists
      containers:
        - name: hsatrace
          # Build it from deploy/Dockerfile, and give your registry's name for it.
          image: hsatrace:0.1.0
          args:
            - daemon
            - --dir=/var/lib/hsatrace
            - --config=/etc/hsatrace/hsatrace.toml
            - --hostname=$(NODE_NAME)
            - --listen=$(POD_IP):9464
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: metrics
              containerPort: 9464
          # Not a liveness probe: on a full disk, a restart would lose the lines that wait.
          readinessProbe:
            httpGet:
              path: /healthz
              port: metrics
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
            limits:
              memory: 1Gi
          volumeMounts:
            - name: state
              mountPath: /var/lib/hsatrace
            - name: config
              mountPath: /etc/hsatrace
              readOnly: true
            # A container's own /dev is a copy, made at its start.
            - name: devices
              mountPath: /dev
            # The names of these directories tell each pod's name and namespace.
            - name: pod-logs
              mountPath: /var/log/pods
              readOnly: true
      volumes:
        - name: state
          hostPath:
            path: /var/lib/hsatrace
            type: DirectoryOrCreate
        - name: config
          configMap:
            name: hsatrace
        - name: devices
          hostPath:
            path: /dev
        - name: pod-logs
          hostPath:
            # The kubelet's podLogsDir.
            path: /var/log/pods
---
# The metrics name every tenant's pods and users, so only Prometheus may ask for them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hsatrace
  namespace: hsatrace
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: hsatrace
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              # The namespace of your Prometheus.
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: metrics
