{{- define "mopd.podsOfRoles" -}}
podSelector:
  matchLabels: {{ include "mopd.releaseLabels" (first .) | fromYaml | toJson }}
  matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: {{ toJson (last .) }}}]
{{- end -}}

{{- /* Ingress only: where models, data and a teacher's server are is the user's choice. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $pods := include "mopd.pods" . | fromJsonArray }}
{{- $collective := list "trainer" }}
{{- range $pods }}{{ if .collective }}{{ $collective = append $collective .role }}{{ end }}{{ end }}
{{- range $pods }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .name }}
  labels:
    {{- include "mopd.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson .selector }}
  policyTypes: [Ingress]
  {{- $scraped := and (or .section (eq .role "watcher")) $.Values.networkPolicy.metricsFrom }}
  {{- if or .port $scraped }}
  ingress:
    {{- if .port }}
    {{- $callers := include "mopd.callers" .role | fromJsonArray }}
    - ports: [{port: {{ .port }}}]
      from:
        - {{ include "mopd.podsOfRoles" (list $ (ternary $callers (append $callers "test") (eq .role "redis"))) | indent 10 | trim }}
    {{- end }}
    {{- if $scraped }}
    - ports: [{port: 8080}{{ range .scraped }}, {port: {{ .port }}}{{ end }}]
      from: {{ toJson $.Values.networkPolicy.metricsFrom }}
    {{- end }}
    {{- if has .role $collective }}
    # NCCL and gloo choose their own ports.
    - from:
        - {{ include "mopd.podsOfRoles" (list $ $collective) | indent 10 | trim }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
