{{/* Takes (list $ POD). As JSON, the settings of its autoscaler, which are empty if it has none. */}}
{{- define "mopd.autoscaler" -}}
{{- $scaling := (first .).Values.autoscaling -}}
{{- $settings := get (dict "rollout" $scaling.rollout "teacher" $scaling.teachers) (last .).role | default dict -}}
{{- ternary $settings dict (gt (int $settings.maxReplicas) (int (last .).replicas)) | toJson -}}
{{- end -}}

{{- /* Rollout and each teacher follow the buffer's backlog. An autoscaler leaves a Deployment alone once it is at zero. */}}
{{- $routes := (include "mopd.needs" . | fromJson).routes }}
{{- range $pod := include "mopd.pods" . | fromJsonArray }}
{{- range .companions }}
  {{- if include "mopd.autoscaler" (list $ (set . "replicas" .config.replicas)) | fromJson }}
    {{- fail (printf "autoscaling: with `placement: turns`, config.%s runs in the trainer's pod, and cannot be scaled" (first .sections)) }}
  {{- end }}
{{- end }}
{{- $settings := include "mopd.autoscaler" (list $ .) | fromJson }}
{{- if $settings }}
{{- $domains := list }}
{{- range $domain, $teacher := $routes }}
  {{- if has $teacher ($pod.teachers | default list) }}{{ $domains = append $domains $domain }}{{ end }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .name }}
  labels: {{ merge (dict) .selector (include "mopd.labels" $ | fromYaml) | toJson }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .name }}}
  minReplicas: {{ .replicas }}
  maxReplicas: {{ int $settings.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: mopd_buffer_backlog
          selector:
            matchLabels: {release: {{ quote $.Release.Name }}, stage: {{ if .teacher }}score{{ else }}generate{{ end }}}
            {{- with $domains }}{{/* A reference model has no domain of its own, and follows them all. */}}
            matchExpressions:
              - {key: domain, operator: In, values: {{ toJson . }}}
            {{- end }}
        target: {type: AverageValue, averageValue: {{ int $settings.backlog | quote }}}
  behavior:
    scaleDown: {stabilizationWindowSeconds: {{ int $.Values.autoscaling.scaleDownSeconds }}}
{{- end }}
{{- end }}
