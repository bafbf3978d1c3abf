{{/* The run's config, and the settings that the chart overrides in it. */}}

{{- define "mopd.isDemo" -}}
{{- $own := or (include "mopd.hasRun" .) (.Values.config.student).model -}}
{{- range .Values.config.domains }}{{ $own = or $own (.).train }}{{ end -}}
{{ if not $own }}true{{ end }}
{{- end -}}

{{- define "mopd.demoFolder" -}}
{{ include "mopd.output" . }}.demo
{{- end -}}

{{/*
The value `config`, on top of `run` or of the demo.
The demo is a file, not a default value, since Helm would merge a default's domains into every user's config.
*/}}
{{- define "mopd.givenConfig" -}}
{{- $under := include "mopd.run" . | fromJson -}}
{{- if include "mopd.isDemo" . -}}
  {{- $under = .Files.Get "demo.yaml" | replace "./" (print (include "mopd.demoFolder" .) "/") | fromYaml -}}
{{- end -}}
{{- mergeOverwrite $under (deepCopy .Values.config) | toJson -}}
{{- end -}}

{{/* The config as the templates read it. */}}
{{- define "mopd.config" -}}
{{- $config := include "mopd.givenConfig" . | fromJson -}}
{{- /* A reference model is served as a teacher is. mopd's `with_references` adds the same entries. */ -}}
{{- range $name, $teacher := deepCopy ($config.teachers | default dict) -}}
  {{- $entry := include "mopd.reference" (list $ $config.teachers $name) -}}
  {{- $model := (($teacher).extrapolate).reference -}}
  {{- if and $entry (ne $entry $model) (not (dig $entry "model" "" $config.teachers)) -}}
    {{- $mopd := $.Files.Get "mopd.json" | fromJson -}}
    {{- $shared := dict -}}
    {{- range $key, $value := $teacher }}{{ if has $key $mopd.references.shared }}{{ $_ := set $shared $key $value }}{{ end }}{{ end -}}
    {{- if has ($shared.engine).type $mopd.engines_without_weights }}{{ $_ := unset $shared "engine" }}{{ end -}}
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

{{/* The `data` of the pods' ConfigMap. They parse `run` themselves, so it means what it does to `mopd run`. */}}
{{- define "mopd.configFiles" -}}
{{- $config := include "mopd.config" . | fromJson -}}
{{- if include "mopd.hasRun" . -}}
  {{- $overrides := set (deepCopy .Values.config) "output" $config.output -}}
  {{- $_ := unset ($overrides.buffer | default dict) "redis_url" -}}
  {{- $given := (include "mopd.givenConfig" . | fromJson).teachers | default dict -}}
  {{- range $name, $teacher := $config.teachers -}}
    {{- if ne (toJson $teacher) (get $given $name | toJson) -}}
      {{- $_ := mergeOverwrite $overrides (dict "teachers" (dict $name $teacher)) -}}
    {{- end -}}
  {{- end -}}
  {{- $config = dict "run" (trimPrefix "\ufeff" .Values.run) "config" $overrides -}}
{{- end -}}
{{- /* JSON is YAML too, and Helm's own YAML would write 1000000 as 1e+06. */ -}}
config.yaml: {{ toPrettyJson $config | quote }}
{{- range $name, $text := .Values.files }}
{{ quote $name }}: {{ quote $text }}
{{- end }}
{{- end -}}

{{/* The config with mopd's defaults for the settings that the chart reads. No pod gets this, since `strategy: auto` chooses what is left out. */}}
{{- define "mopd.settings" -}}
{{- $config := include "mopd.config" . | fromJson -}}
{{- $mopd := .Files.Get "mopd.json" | fromJson -}}
{{- include "mopd.fill" (list $config $mopd.defaults) -}}
{{- range $config.domains }}{{ include "mopd.fill" (list (. | default dict) $mopd.domain) }}{{ end -}}
{{- range $name, $teacher := $config.teachers -}}
  {{- $teacher = $teacher | default dict -}}
  {{- include "mopd.fill" (list $teacher $mopd.teacher) -}}
  {{- include "mopd.fill" (list $teacher.engine (get $mopd.engines $teacher.engine.type | default dict)) -}}
  {{- with $teacher.extrapolate }}{{ include "mopd.fill" (list . $mopd.extrapolate) }}{{ end -}}
  {{- $_ := set $config.teachers $name $teacher -}}
{{- end -}}
{{- toJson $config -}}
{{- end -}}

{{/* Takes (list SECTION DEFAULTS), and changes the section. Helm's `merge` would also replace a 0. */}}
{{- define "mopd.fill" -}}
{{- $section := first . -}}
{{- range $key, $default := last . -}}
  {{- if kindIs "map" $default -}}
    {{- $_ := set $section $key (get $section $key | default dict) -}}
    {{- include "mopd.fill" (list (get $section $key) $default) -}}
  {{- else if not (hasKey $section $key) -}}
    {{- $_ := set $section $key $default -}}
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

{{/*
The config's timeouts. A peer that restarts must be scheduled and load its model, so by default it has `startup`. Teachers
that take turns load one after another, so the default `startup` is multiplied by their number.
*/}}
{{- define "mopd.timeouts" -}}
{{- $timeouts := (include "mopd.settings" . | fromJson).timeouts -}}
{{- if not ((include "mopd.config" . | fromJson).timeouts).startup -}}
  {{- $roles := include "mopd.roles" . | fromJsonArray -}}
  {{- $loads := 1 -}}
  {{- range concat $roles ((first $roles).companions | default list) -}}
    {{- if and .takesTurns .teachers }}{{ $loads = max $loads (len .teachers) }}{{ end -}}
  {{- end -}}
  {{- $_ := set $timeouts "startup" (mulf $loads $timeouts.startup) -}}
{{- end -}}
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
{{- $timeouts := include "mopd.timeouts" $ | fromJson -}}
{{- $overrides := dict "timeouts.reconnect" $timeouts.reconnect "timeouts.startup" $timeouts.startup -}}
{{- range include "mopd.pods" $ | fromJsonArray -}}
  {{- if eq .role "redis" -}}
    {{- $_ := set $overrides "buffer.redis_url" (printf "redis://%s:%v" .service .port) -}}
  {{- else if .service -}}
    {{- $address := printf "dns:///%s:%v" .service .port -}}
    {{- range .sections }}{{ $_ := set $overrides (print . ".address") $address }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- with $.Values.redis.url }}{{ $_ := set $overrides "buffer.redis_url" . }}{{ end -}}
{{- $_ := set $overrides "buffer.namespace" (printf "mopd:%s:%s" $.Release.Namespace $.Release.Name) -}}
{{- range $pod.sections -}}
  {{- if $pod.sglang -}}
    {{- /* Each pod has its own server at this URL. mopd refuses a config in which several replicas share one. */ -}}
    {{- $_ := set $overrides (print . ".engine.url") "http://127.0.0.1:30000" -}}
    {{- $_ := set $overrides (print . ".replicas") 1 -}}
    {{- $_ := set $overrides (print . ".engine.admin_key_env") (include "mopd.adminKeyVariable" $pod) -}}
  {{- end -}}
  {{- if and $pod.served $pod.apiKeySecret -}}
    {{- $_ := set $overrides (print . ".engine.api_key_env") (include "mopd.apiKeyVariable" $pod) -}}
  {{- end -}}
{{- end -}}
{{- range $pod.spawned }}{{ $_ := set $overrides (print . ".engine.command") $.Values.sglang.command }}{{ end -}}
{{- /* A teacher that has a pod of its own all the same is at a server, and waits for no turn. */ -}}
{{- if and $pod.teacher (eq (toString (include "mopd.config" $ | fromJson).placement) "turns") }}{{ $_ := set $overrides "placement" "apart" }}{{ end -}}
{{- $arguments := list "/etc/mopd/config.yaml" -}}
{{- range $key, $value := $overrides }}{{ $arguments = append $arguments (print $key "=" (toJson $value)) }}{{ end -}}
{{- $arguments = concat $arguments (list "--host" "0.0.0.0" "--port" $pod.port "--http-port" 8080) -}}
{{- range $pod.teachers }}{{ $arguments = append $arguments (print "--name=" .) }}{{ end -}}
{{- include "mopd.arguments" $arguments -}}
{{- end -}}
