apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "leakwatch.metadata" . | nindent 2 }}
data:
  leakwatch.toml: {{ .Values.config | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "leakwatch.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "leakwatch.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "leakwatch.labels" . | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/config" (sha256sum .Values.config)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      # Without the host's PID namespace the daemon sees only itself.
      hostPID: true
      automountServiceAccountToken: false
      # The workers get 30 s for their last reports.
      terminationGracePeriodSeconds: 45
      {{- range $key := list "imagePullSecrets" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with index $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: leakwatch
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - daemon
            - --config=/etc/leakwatch/leakwatch.toml
            - --web.listen-address=:{{ .Values.port }}
            {{- if .Values.webConfigSecret }}
            - --web.config.file=/etc/leakwatch-web/web.yml
            {{- end }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          livenessProbe:
            {{- if .Values.webConfigSecret }}
            # The kubelet has neither the password nor a client certificate.
            tcpSocket: {port: metrics}
            {{- else }}
            httpGet: {path: /healthz, port: metrics}
            {{- end }}
            initialDelaySeconds: 30
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/leakwatch, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: socket, mountPath: /run/leakwatch}
            - {name: state, mountPath: /var/lib/leakwatch}
            {{- if .Values.webConfigSecret }}
            - {name: web, mountPath: /etc/leakwatch-web, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "leakwatch.name" . }}}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: socket, hostPath: {path: /run/leakwatch, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/leakwatch, type: DirectoryOrCreate}}
        {{- with .Values.webConfigSecret }}
        - {name: web, secret: {secretName: {{ quote . }}}}
        {{- end }}
