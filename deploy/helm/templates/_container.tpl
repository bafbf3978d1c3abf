{{/* What all containers have in common. Each of these takes (list $ POD). */}}

{{- define "mopd.container" -}}
{{- $ := first . -}}
{{- $pod := last . -}}
{{- $resources := deepCopy ($pod.resources | default dict) -}}
{{- $devices := deepCopy (($pod.rdma).resources | default dict) -}}
{{- with $pod.gpus }}{{ $_ := set $devices $.Values.gpu.resource . }}{{ end -}}
{{- with $devices }}{{ $resources = mergeOverwrite $resources (dict "limits" .) }}{{ end -}}
image: {{ quote $pod.image }}
imagePullPolicy: {{ $.Values.images.pullPolicy }}
resources: {{ toJson $resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: {{ not $pod.writableRoot }}
  capabilities: {drop: [ALL]{{ if ($pod.rdma).ipcLock }}, add: [IPC_LOCK]{{ end }}}
env:
  {{- /* If two variables have the same name, keep the later one. */}}
  {{- $env := concat (include "mopd.env" . | fromYamlArray) $pod.env }}
  {{- $last := dict }}
  {{- range $i, $variable := $env }}{{ $_ := set $last $variable.name $i }}{{ end }}
  {{- range $i, $variable := $env }}
  {{- if eq $i (get $last $variable.name) }}
  - {{ toJson $variable }}
  {{- end }}
  {{- end }}
{{- with $pod.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
volumeMounts:
  {{- include "mopd.mounts" . | nindent 2 }}
{{- end -}}

{{- define "mopd.env" -}}
{{- $ := first . -}}
{{- $pod := last . -}}
{{- $secret := include "mopd.secret" $ | quote -}}
- {name: MOPD_CAUSE_FILE, value: /dev/termination-log}
{{- if and (or $pod.section (eq $pod.role "test")) (not $pod.noToken) }}
- {name: MOPD_TOKEN, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: token}}}
- {name: GRPC_VERBOSITY, value: NONE}
{{- end }}
{{- if has $pod.role (list "buffer" "redis") }}
{{- if not $.Values.redis.url }}
- {name: MOPD_REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: redis-password}}}
{{- else if $.Values.redis.passwordSecret }}
- {name: MOPD_REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote $.Values.redis.passwordSecret }}, key: password}}}
{{- end }}
{{- end }}
{{- if or $pod.worker (eq $pod.role "prepare") }}
{{- /* A pod sees all of its node's cores, and torch would start a thread for each. */}}
- name: OMP_NUM_THREADS
  valueFrom: {resourceFieldRef: {resource: {{ if (($pod.resources).limits).cpu }}limits{{ else }}requests{{ end }}.cpu}}
- {name: OMP_WAIT_POLICY, value: PASSIVE}
- {name: OPENBLAS_NUM_THREADS, value: "1"}
- {name: TOKENIZERS_PARALLELISM, value: "false"}
- {name: HF_HOME, value: {{ if $pod.modelCacheClaim }}/model-cache{{ else }}/runs/.cache{{ end }}}
- {name: HF_HUB_DISABLE_PROGRESS_BARS, value: "1"}
{{- /* torch looks up the user's name, and the pod's uid may have no passwd entry in the image. */}}
- {name: USER, value: mopd}
- {name: HOME, value: /tmp}
{{- end }}
{{- with $pod.hfTokenSecret }}
- {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}}
{{- end }}
{{- with $pod.gpus }}
{{- /* With this, `device: auto` never means the CPU. */}}
- {name: MOPD_GPUS, value: "{{ . }}"}
{{- end }}
{{- with include "mopd.sglangNcclFile" $pod }}
- {name: MOPD_SGLANG_NCCL_FILE, value: {{ . }}}
{{- end }}
{{- if and $pod.served $pod.apiKeySecret }}
- name: {{ include "mopd.apiKeyVariable" $pod | quote }}
  valueFrom: {secretKeyRef: {name: {{ quote $pod.apiKeySecret }}, key: api-key}}
{{- end }}
{{- if or $pod.sglang (and (eq $pod.role "trainer") (not $pod.takesTurns)) }}
- {name: MOPD_SGLANG_IN_POD, value: "1"}
{{- end }}
{{- if $pod.sglang }}
- name: {{ include "mopd.adminKeyVariable" $pod | quote }}
  valueFrom: {secretKeyRef: {name: {{ $secret }}, key: sglang-key}}
{{- end }}
{{- end -}}

{{- define "mopd.mounts" -}}
{{- $ := first . -}}
{{- $pod := last . -}}
- {name: tmp, mountPath: /tmp}
{{- if $pod.hasVolume }}
- {name: runs, mountPath: /runs}
{{- end }}
{{- if $pod.section }}
{{- /* Mount each file by itself. In a mounted ConfigMap, real paths differ between pods, so the config would seem to have changed. */}}
{{- range prepend (keys $.Values.files | sortAlpha) "config.yaml" }}
- {name: config, mountPath: /etc/mopd/{{ . }}, subPath: {{ quote . }}, readOnly: true}
{{- end }}
{{- end }}
{{- if $pod.shmSize }}
- {name: shm, mountPath: /dev/shm}
{{- end }}
{{- if $pod.modelCacheClaim }}
- {name: model-cache, mountPath: /model-cache}
{{- end }}
{{- range uniq ($pod.volumeMounts | default list) }}
- {{ toJson . }}
{{- end }}
{{- end -}}
