{{/* The config goes into a ConfigMap, so it may hold no secret. `mopd.base.secrecy` has the same patterns. */}}
{{- define "mopd.refuseSecrets" -}}
{{- $config := .Values.config -}}
{{- $urls := dict "mirror" $config.mirror -}}
{{- $arguments := dict "objective.options" ($config.objective).options -}}
{{- $engines := dict "rollout" ($config.rollout).engine -}}
{{- range $name, $domain := $config.domains -}}
  {{- range list "train" "eval" "test" }}{{ $_ := set $urls (printf "domains.%s.%s" $name .) (get ($domain | default dict) .) }}{{ end -}}
{{- end -}}
{{- range $name, $teacher := $config.teachers }}{{ $_ := set $engines (print "teachers." $name) ($teacher).engine }}{{ end -}}
{{- range $key, $engine := $engines -}}
  {{- range list "flags" "command" }}{{ $_ := set $arguments (printf "%s.engine.%s" $key .) (get ($engine | default dict) .) }}{{ end -}}
{{- end -}}
{{- $cure := "holds a secret, and the config would be stored in a ConfigMap. Put the secret in a Kubernetes Secret that `workers.envFrom` names; a URL can refer to it as ${NAME}" -}}
{{- range $key, $value := $urls -}}
  {{- range ternary $value (list $value) (kindIs "slice" $value) -}}
    {{- if and (kindIs "string" .) (include "mopd.urlHasSecret" .) }}{{ fail (printf "config.%s %s" $key $cure) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- range $key, $value := $arguments -}}
  {{- if regexMatch `(?i)(?:(?:api|access|auth|hf|secret)[-_]?(?:key|token)|secret|password)\\?["=: ,]+\\?"?[^"\\ ,:=}\]$][^"\\ ,}\]]{5,}` (toJson $value) -}}
    {{- fail (printf "config.%s %s" $key $cure) -}}
  {{- end -}}
{{- end -}}
{{- if include "mopd.urlHasSecret" .Values.redis.url -}}
  {{- fail "redis.url holds a secret; name a Secret that holds the password in redis.passwordSecret" -}}
{{- end -}}
{{- end -}}

{{- define "mopd.urlHasSecret" -}}
{{- $url := regexReplaceAll `\$\{[A-Za-z_][A-Za-z0-9_]*\}` . "" -}}
{{- $password := regexMatch `://[^/:]*:([^/]+)@|^https?://([^/:@]{16,}):?@` $url -}}
{{- $signed := regexMatch `(?i)[?&][^=&]*(?:sig|token|key|secret|password|credential|auth)[^=&]*=([^&]+)|[?&][^=&]*=([^&]{20,})` $url -}}
{{- if and (contains "://" $url) (or $password $signed) }}true{{ end -}}
{{- end -}}
