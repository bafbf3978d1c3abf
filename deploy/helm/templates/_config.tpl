{{/* The run's config, and the settings that the chart overrides in it. */}}

{{- define "mopd.isDemo" -}}
{{- $own := (.Values.config.student).model -}}
{{- range .Values.config.domains }}{{ $own = or $own (.).train }}{{ end -}}
{{ if not $own }}true{{ end }}
{{- end -}}

{{- define "mopd.demoFolder" -}}
{{ include "mopd.output" . }}.demo
{{- end -}}

{{/* The demo is a file, not a default value, since Helm would merge a default's domains into every user's config. */}}
{{- define "mopd.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- if include "mopd.isDemo" . -}}
  {{- $demo := .Files.Get "demo.yaml" | replace "./" (print (include "mopd.demoFolder" .) "/") | fromYaml -}}
  {{- $config = mergeOverwrite $demo $config -}}
{{- end -}}
{{- /* A reference model is served as a teacher is. mopd's `with_references` adds the same entries. */ -}}
{{- range $name, $teacher := deepCopy ($config.teachers | default dict) -}}
  {{- $entry := include "mopd.reference" (list $config $name) -}}
  {{- $model := (($teacher).extrapolate).reference -}}
  {{- if and $entry (ne $entry $model) (not (dig $entry "model" "" $config.teachers)) -}}
    {{- $shared := pick $teacher "tokenizer" "tokenizer_revision" "trust_remote_code" "engine" "replicas" "attempts" -}}
    {{- if eq ($shared.engine).type "openai" }}{{ $_ := unset $shared "engine" }}{{ end -}}
    {{- $_ := unset ($shared.engine | default dict) "url" -}}
    {{- range $key, $value := get $config.teachers $entry | default dict }}{{ $_ := set $shared $key $value }}{{ end -}}
    {{- $_ := set $config.teachers $entry (set $shared "model" $model) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $config "output" (include "mopd.output" .) -}}
{{- /* The chart supplies its own URL, and the user's may hold a password. */ -}}
{{- $_ := unset ($config.buffer | default dict) "redis_url" -}}
{{- toJson $config -}}
{{- end -}}

{{/* Takes (list CONFIG TEACHER). The entry of `teachers` that serves the model it is extrapolated from, if it is. */}}
{{- define "mopd.reference" -}}
{{- $teachers := (first .).teachers | default dict -}}
{{- with (get $teachers (last .) | default dict).extrapolate -}}
  {{- if and .reference (ne (float64 (.factor | default 0)) 1.0) -}}
    {{- ternary .reference (print (last $) "-reference") (hasKey $teachers (toString .reference)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Pods restart when this changes. It leaves out the numbers of replicas, so that scaling restarts nothing. */}}
{{- define "mopd.checksum" -}}
{{- $config := include "mopd.config" . | fromJson -}}
{{- $_ := set $config "rollout" (omit ($config.rollout | default dict) "replicas") -}}
{{- range $config.teachers }}{{ $_ := unset (default dict .) "replicas" }}{{ end -}}
{{- list $config .Values.files | toJson | sha256sum -}}
{{- end -}}

{{/* The config's timeouts. A peer that restarts must be scheduled and load its model, so by default it has `startup`. */}}
{{- define "mopd.timeouts" -}}
{{- $timeouts := merge (deepCopy (.Values.config.timeouts | default dict)) (dict "startup" 900 "shutdown" 30) -}}
{{- merge $timeouts (dict "reconnect" $timeouts.startup) | toJson -}}
{{- end -}}

{{/* Takes a served teacher's POD. The variable that gets its `apiKeySecret`. */}}
{{- define "mopd.apiKeyVariable" -}}
{{ .config.engine.api_key_env | default "OPENAI_API_KEY" }}
{{- end -}}

{{/* Takes a POD that has its own SGLang. The variable that gets that server's admin key. */}}
{{- define "mopd.adminKeyVariable" -}}
{{ .config.engine.admin_key_env | default "SGLANG_ADMIN_API_KEY" }}
{{- end -}}

{{/* Takes (list $ POD). A service's command line: the config, overrides and ports. */}}
{{- define "mopd.serviceArguments" -}}
{{- $ := first . -}}
{{- $pod := last . -}}
{{- $overrides := dict "timeouts.reconnect" (include "mopd.timeouts" $ | fromJson).reconnect -}}
{{- range include "mopd.pods" $ | fromJsonArray -}}
  {{- if eq .role "redis" -}}
    {{- $_ := set $overrides "buffer.redis_url" (printf "redis://%s:%v" .service .port) -}}
  {{- else if .service -}}
    {{- $_ := set $overrides (print .section ".address") (printf "dns:///%s:%v" .service .port) -}}
  {{- end -}}
{{- end -}}
{{- with $.Values.redis.url }}{{ $_ := set $overrides "buffer.redis_url" . }}{{ end -}}
{{- $_ := set $overrides "buffer.namespace" (printf "mopd:%s:%s" $.Release.Namespace $.Release.Name) -}}
{{- if $pod.sglang -}}
  {{- /* Each pod has its own server at this URL. mopd refuses a config in which several replicas share one. */ -}}
  {{- $_ := set $overrides (print $pod.section ".engine.url") "http://127.0.0.1:30000" -}}
  {{- $_ := set $overrides (print $pod.section ".replicas") 1 -}}
  {{- $_ := set $overrides (print $pod.section ".engine.admin_key_env") (include "mopd.adminKeyVariable" $pod) -}}
{{- end -}}
{{- if and $pod.openai $pod.apiKeySecret -}}
  {{- $_ := set $overrides (print $pod.section ".engine.api_key_env") (include "mopd.apiKeyVariable" $pod) -}}
{{- end -}}
{{- $arguments := list "/etc/mopd/config.yaml" -}}
{{- range $key, $value := $overrides }}{{ $arguments = append $arguments (print $key "=" (toJson $value)) }}{{ end -}}
{{- $arguments = concat $arguments (list "--host" "0.0.0.0" "--port" $pod.port "--http-port" 8080) -}}
{{- with $pod.teacher }}{{ $arguments = append $arguments (print "--name=" .) }}{{ end -}}
{{- include "mopd.arguments" $arguments -}}
{{- end -}}
