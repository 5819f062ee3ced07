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
    [audit]
    arguments = true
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
      # This also gives it the node's host name, which is in every line of the log.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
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
            - --listen=$(NODE_IP):9464
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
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
        - name: pod-logs
          hostPath:
            path: /var/log/pods
