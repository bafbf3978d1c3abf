{{- define "mopd.job.trainer" -}}
{{- $pod := include "mopd.pod" (list $ "trainer") | fromJson -}}
completionMode: Indexed
completions: {{ $pod.nodes }}
parallelism: {{ $pod.nodes }}
{{- /* Not backoffLimitPerIndex, whose finalizers keep a namespace from being deleted. */}}
backoffLimit: {{ (include "mopd.settings" . | fromJson).restarts | int }}
podReplacementPolicy: Failed
podFailurePolicy:
  {{- include "mopd.failurePolicy" . | nindent 2 }}
template:
  {{- include "mopd.podTemplate" (list $ $pod) | nindent 2 }}
    restartPolicy: Never
    subdomain: {{ $pod.name }}-pods
    terminationGracePeriodSeconds: {{ add 30 (include "mopd.timeouts" . | fromJson).shutdown }}
    containers:
      - name: trainer
        command: [python, -m, mopd.launch.pods.tee, {{ include "mopd.output" . | quote }}, mopd.launch.pods.trainer, --nodes, "{{ $pod.nodes }}", --subdomain, {{ $pod.name }}-pods{{ if $.Values.watcher.enabled }}, --watcher, {{ include "mopd.fullname" $ }}-watcher{{ end }}]
        args: {{ include "mopd.serviceArguments" (list $ $pod) }}
        ports:
          - {name: grpc, containerPort: {{ $pod.port }}}
          - {name: http, containerPort: 8080}
          {{- range $pod.scraped }}
          - {name: {{ .name }}, containerPort: {{ .port }}}
          {{- end }}
        {{- include "mopd.container" (list $ $pod) | nindent 8 }}
{{- end -}}

{{- $pod := include "mopd.pod" (list $ "trainer") | fromJson -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "mopd.jobName" (list $ "trainer") }}
  {{- include "mopd.workloadMetadata" (list $ $pod) | nindent 2 }}
spec:
  {{- include "mopd.job.trainer" . | nindent 2 }}
---
# Gives each pod the name by which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $pod.name }}-pods
  labels:
    {{- include "mopd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ toJson $pod.selector }}
