apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: leakwatch
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: leakwatch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: leakwatch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9847"}
    spec:
      # Without the host's PID namespace the daemon sees only itself.
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux, kubernetes.io/arch: amd64}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # On GPU nodes whose default runtime is not NVIDIA's:
      # runtimeClassName: nvidia
      containers:
        - name: leakwatch
          # Build deploy/Dockerfile, push it where your nodes can pull it, and name it here.
          image: leakwatch:0.1.0
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          ports:
            - {name: metrics, containerPort: 9847}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 30
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            # No limit on CPU: a throttled daemon would close its probe windows late.
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: socket, mountPath: /run/leakwatch}
            - {name: state, mountPath: /var/lib/leakwatch}
      volumes:
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: socket, hostPath: {path: /run/leakwatch, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/leakwatch, type: DirectoryOrCreate}}
