apiVersion: v1
kind: Service
metadata:
  {{- include "leakwatch.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "leakwatch.labels" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.port }}, targetPort: metrics}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "leakwatch.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # The rules look for job="leakwatch", whatever the release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "leakwatch.labels" . | nindent 6 }}
  endpoints:
    {{- $byNode := list (dict "sourceLabels" (list "__meta_kubernetes_pod_node_name") "targetLabel" "instance") }}
    - {{ merge (dict "port" "metrics") .Values.serviceMonitor.endpoint (dict "relabelings" $byNode) | toJson }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "leakwatch.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "rules.yml" | nindent 2 }}
{{- end }}
