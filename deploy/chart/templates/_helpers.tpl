{{- define "leakwatch.name" -}}
{{ ternary .Release.Name (printf "%s-leakwatch" .Release.Name) (contains "leakwatch" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "leakwatch.labels" -}}
app.kubernetes.io/name: leakwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "leakwatch.metadata" -}}
name: {{ include "leakwatch.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "leakwatch.labels" . | nindent 2 }}
{{- end }}
