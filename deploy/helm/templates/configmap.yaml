{{- include "mopd.refuseSecrets" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mopd.fullname" . }}
  labels:
    {{- include "mopd.labels" . | nindent 4 }}
data:
  {{- /* JSON is YAML too, and Helm's own YAML would write 1000000 as 1e+06. */}}
  config.yaml: {{ include "mopd.config" . | fromJson | toPrettyJson | toJson }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ quote $text }}
  {{- end }}
