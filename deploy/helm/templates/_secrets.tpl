{{/* The config goes into a ConfigMap, so it may hold no secret. The keys and the patterns are those of mopd.base.secrecy. */}}
{{- define "mopd.refuseSecrets" -}}
{{- $secrets := (.Files.Get "mopd.json" | fromJson).secrets -}}
{{- /* `run` is stored as it was written, with its comments and with what `config` overrides. */ -}}
{{- include "mopd.refuseSecretsIn" (list $secrets "run" (include "mopd.run" . | fromJson)) -}}
{{- $comments := regexFindAll `(?m)(^|\s)#.*` (.Values.run | default "") -1 | join " " -}}
{{- $found := false -}}
{{- range splitList " " $comments }}{{ if include "mopd.urlHasSecret" (list $secrets .) }}{{ $found = true }}{{ end }}{{ end -}}
{{- /* A setting has a colon or an equals sign, or is a flag. Anything else is prose. */ -}}
{{- range regexFindAll (print `(--)?` $secrets.in_arguments) $comments -1 }}{{ if regexMatch `^--|[:=]` . }}{{ $found = true }}{{ end }}{{ end -}}
{{- if $found -}}
  {{- fail "run has a comment with a password or a key, and the file would be stored in a ConfigMap; remove it" -}}
{{- end -}}
{{- include "mopd.refuseSecretsIn" (list $secrets "config" (include "mopd.config" . | fromJson)) -}}
{{- if include "mopd.urlHasSecret" (list $secrets .Values.redis.url) -}}
  {{- fail "redis.url holds a secret; name a Secret that holds the password in redis.passwordSecret" -}}
{{- end -}}
{{- end -}}

{{/* Takes (list SECRETS KEY VALUE). Arguments are read as one text, since a secret is known by the argument before it. */}}
{{- define "mopd.refuseSecretsIn" -}}
{{- $secrets := first . -}}
{{- $key := index . 1 -}}
{{- $value := last . -}}
{{- $leaf := splitList "." $key | last -}}
{{- $found := false -}}
{{- if and (has $leaf $secrets.argument_keys) (not (regexMatch `(domains|teachers)\.[^.]*$` $key)) -}}
  {{- $found = regexMatch $secrets.in_arguments (toJson $value) -}}
{{- else if kindIs "map" $value -}}
  {{- range $name, $branch := $value }}{{ include "mopd.refuseSecretsIn" (list $secrets (print $key "." $name) $branch) }}{{ end -}}
{{- else if kindIs "slice" $value -}}
  {{- $found = and (eq $leaf "mcp") (regexMatch $secrets.in_arguments (toJson $value)) -}}
  {{- range $value }}{{ include "mopd.refuseSecretsIn" (list $secrets $key .) }}{{ end -}}
{{- else if and (kindIs "string" $value) (has $leaf $secrets.location_keys) -}}
  {{- $found = include "mopd.urlHasSecret" (list $secrets $value) -}}
{{- end -}}
{{- if $found -}}
  {{- fail (printf "%s holds a secret, and the config would be stored in a ConfigMap. Put the secret in a Kubernetes Secret that `workers.envFrom` names; a URL can refer to it as ${NAME}" $key) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list SECRETS TEXT). */}}
{{- define "mopd.urlHasSecret" -}}
{{- $url := regexReplaceAll (first .).variable (last .) "" -}}
{{- range (first .).in_url }}{{ if and (contains "://" $url) (regexMatch . $url) }}true{{ end }}{{ end -}}
{{- end -}}
