# Build deploy/Dockerfile, push it where your nodes can pull it, and name it here.
image:
  repository: leakwatch
  # The chart's appVersion if empty.
  tag: ""
imagePullSecrets: []

port: 9847
# The text of leakwatch.toml.
config: ""
# A Secret with a web.yml for TLS and basic auth, and the files that it names.
webConfigSecret: ""

# On GPU nodes whose default runtime is not NVIDIA's: nvidia.
runtimeClassName: ""
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
  # What the image was built for. Set it to null with an image for both amd64 and arm64.
  kubernetes.io/arch: amd64
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
resources:
  requests: {cpu: 20m, memory: 128Mi}
  # No limit on CPU: a throttled daemon would close its probe windows late.
  limits: {memory: 1Gi}
# For a Prometheus without the operator.
podAnnotations: {prometheus.io/scrape: "true", prometheus.io/port: "9847"}

# These two need the Prometheus operator, and the labels that its selectors ask for.
serviceMonitor:
  enabled: true
  labels: {}
  # Added to the endpoint: scheme, tlsConfig and basicAuth go here.
  endpoint:
    interval: 15s
prometheusRule:
  enabled: true
  labels: {}
