{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "mopd.fullname" $ }}
  labels: {{- merge (include "mopd.labels" $ | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: mopd
      app.kubernetes.io/instance: {{ $.Release.Name | quote }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [buffer, rollout, teacher, trainer, watcher]}
  podMetricsEndpoints:
    # These ports bypass Istio's proxy, so strict mTLS does not block a plain scrape.
    {{- range prepend (include "mopd.pod" (list $ "trainer") | fromJson).scraped (dict "name" "http") }}
    - port: {{ .name }}
      interval: {{ $.Values.monitoring.podMonitor.interval | quote }}
      relabelings:
        # Only the trainer's first pod listens, and it reports for every rank.
        - action: drop
          sourceLabels: [__meta_kubernetes_pod_annotation_batch_kubernetes_io_job_completion_index]
          regex: "[1-9][0-9]*"
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]
          targetLabel: release
        - action: replace
          {{- with .role }}
          replacement: {{ . }}
          {{- else }}
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          {{- end }}
          targetLabel: component
        # The GPU and memory panels know the release's pods only by how their names begin.
        - action: replace
          replacement: {{ include "mopd.fullname" $ }}
          targetLabel: fullname
    {{- end }}
{{- end }}
{{- end }}
