{{/*
Which pods the run needs: a JSON list with an entry for each Deployment or Job, which the other templates range over.
An entry has its layers of values merged, what `mopd.roles` says of it, and also: name, selector, replicas, gpus, image and
account; `port`, `service` and `section` (the first of its `sections`) if it listens; `teacher` (the first of its
`teachers`); `sglang` if that runs beside it; `served` if someone else's server holds its model; `collective` if it
receives weights in a process group; `spawned`, the sections whose SGLang runs in mopd's own container; and `scraped`,
the `name`, `role` and HTTP `port` of each process of its companions.
*/}}
{{- define "mopd.pods" -}}
{{- $config := include "mopd.config" . | fromJson -}}
{{- $pods := list -}}
{{- $hasRollout := (include "mopd.needs" . | fromJson).rollout -}}
{{- range include "mopd.roles" . | fromJsonArray -}}
  {{- $pods = append $pods . -}}
  {{- if or (eq .role "rollout") (and .companions $hasRollout) -}}
    {{- $pods = append $pods (dict "role" "buffer" "sections" (list "buffer")) -}}
    {{- if not $.Values.redis.url }}{{ $pods = append $pods (dict "role" "redis") }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if .Values.watcher.enabled }}{{ $pods = append $pods (dict "role" "watcher") }}{{ end -}}
{{- if include "mopd.isDemo" . }}{{ $pods = append $pods (dict "role" "prepare") }}{{ end -}}
{{- $pods = append $pods (dict "role" "test") -}}

{{- $planned := list -}}
{{- $names := list -}}
{{- range $pods -}}
  {{- $pod := include "mopd.describe" (list $ .) | fromJson -}}
  {{- if has $pod.name $names -}}
    {{- fail (printf "config.teachers.%s: Kubernetes would give it another teacher's name, %s; rename one" $pod.teacher $pod.name) -}}
  {{- end -}}
  {{- $names = append $names $pod.name -}}
  {{- $planned = append $planned $pod -}}
{{- end -}}
{{- range $name, $_ := .Values.teachers -}}
  {{- if not (hasKey ($config.teachers | default dict) $name) -}}
    {{- fail (printf "teachers.%s: there is no such teacher under config.teachers" $name) -}}
  {{- end -}}
{{- end -}}
{{- toJson $planned -}}
{{- end -}}

{{/* Takes (list $ ROLE). The one entry of that role. */}}
{{- define "mopd.pod" -}}
{{- range include "mopd.pods" (first .) | fromJsonArray }}{{ if eq .role (last $) }}{{ toJson . }}{{ end }}{{ end -}}
{{- end -}}

{{/* Takes (list $ OUTLINE), and fills the outline in. */}}
{{- define "mopd.describe" -}}
{{- $ := first . -}}
{{- $role := (last .).role -}}
{{- $worker := has $role (list "trainer" "rollout" "teacher") -}}
{{- $layers := list $.Values.defaults (ternary $.Values.workers dict $worker) (get $.Values $role) -}}
{{- range (last .).teachers }}{{ $layers = append $layers (get $.Values.teachers .) }}{{ end -}}
{{- range (last .).companions -}}
  {{- $own := list (get $.Values .role) -}}
  {{- range .teachers }}{{ $own = append $own (get $.Values.teachers .) }}{{ end -}}
  {{- $layers = append $layers (pick (include "mopd.layers" $own | fromJson) "env" "envFrom" "volumes" "volumeMounts") -}}
{{- end -}}
{{- $pod := include "mopd.layers" $layers | fromJson -}}
{{- range $key, $value := last . }}{{ $_ := set $pod $key $value }}{{ end -}}
{{- with $pod.sections }}{{ $_ := set $pod "section" (first .) }}{{ end -}}
{{- with get (dict "redis" 6379 "buffer" 7410 "rollout" 7411 "teacher" 7412 "trainer" 7413) $role }}{{ $_ := set $pod "port" . }}{{ end -}}

{{- if and (eq $role "redis") (not (or (($pod.resources).requests).memory (($pod.resources).limits).memory)) -}}
  {{- $_ := mergeOverwrite $pod (dict "resources" (dict "requests" (dict "memory" (include "mopd.redisMemory" $)))) -}}
{{- end -}}

{{- $name := print (include "mopd.fullname" $) "-" $role -}}
{{- $selector := set (include "mopd.releaseLabels" $ | fromYaml) "app.kubernetes.io/component" $role -}}
{{- with $pod.teacher -}}
  {{- $name = include "mopd.dnsName" (list (print $name "-" .) 58) -}}
  {{- $_ := set $selector "mopd/teacher" (include "mopd.dnsName" (list . 63)) -}}
{{- end -}}
{{- $_ := set $pod "name" $name -}}
{{- $_ := set $pod "selector" $selector -}}
{{- $_ := set $pod "account" ($pod.serviceAccountName | default (ternary "default" $name (eq $role "test"))) -}}
{{- $_ := set $pod "worker" $worker -}}
{{- $_ := set $pod "hasVolume" (not (has $role (list "redis" "watcher"))) -}}
{{- $_ := set $pod "replicas" (($pod.config).replicas | default 1 | int) -}}
{{- $_ := set $pod "sglang" (and (not $pod.takesTurns) (not (empty (include "mopd.startsSglang" $pod)))) -}}
{{- include "mopd.describeTurns" (list $ $pod) -}}
{{- $mopd := $.Files.Get "mopd.json" | fromJson -}}
{{- $_ := set $pod "served" (has (($pod.config).engine).type $mopd.engines_without_weights) -}}
{{- $_ := set $pod "collective" (has ($pod.config).weights $mopd.collective_routes) -}}
{{- $_ := set $pod "gpus" (ternary (include "mopd.gpus" (list $ $pod)) 0 (and $worker (not $pod.served)) | int) -}}
{{- if $pod.port -}}
  {{- /* A Service cannot stop being headless, so the mesh's has another name. */ -}}
  {{- $_ := set $pod "service" (ternary (print $name "-mesh") $name $.Values.mesh.enabled) -}}
{{- end -}}

{{- $images := $.Values.images -}}
{{- $image := $images.buffer -}}
{{- if or $worker (eq $role "prepare") }}{{ $image = $images.cpu }}{{ end -}}
{{- if and $worker (or $.Values.gpu.enabled $pod.gpus) }}{{ $image = $images.cuda }}{{ end -}}
{{- $image = printf "%s/%s:%s" $images.registry $image ($images.tag | default $.Chart.AppVersion) -}}
{{- set $pod "image" (ternary $images.redis $image (eq $role "redis")) | toJson -}}
{{- end -}}

{{/* Takes a POD or a companion. */}}
{{- define "mopd.startsSglang" -}}
{{ if and (eq ((.config).engine).type "sglang") (not .config.engine.url) }}true{{ end }}
{{- end -}}

{{/* Takes (list $ POD), and sets its `spawned` and `scraped`. mopd/launch/pods/companions.py counts the ports so too. */}}
{{- define "mopd.describeTurns" -}}
{{- $pod := last . -}}
{{- $spawned := list -}}
{{- range append ($pod.companions | default list) $pod -}}
  {{- if and .takesTurns (include "mopd.startsSglang" .) }}{{ $spawned = concat $spawned .sections }}{{ end -}}
{{- end -}}
{{- with $spawned -}}
  {{- if not (isAbs (first (first $).Values.sglang.command)) -}}
    {{- fail (printf "sglang.command: config.%s takes turns, so SGLang must run in mopd's container. Build the CUDA image on SGLang's, with BASE_IMAGE, and begin this command with the absolute path of SGLang's Python there" (first .)) -}}
  {{- end -}}
  {{- $_ := set (set $pod "spawned" .) "writableRoot" true -}}
{{- end -}}
{{- $scraped := list -}}
{{- range $companion := $pod.companions -}}
  {{- range until (int .config.replicas) -}}
    {{- $scraped = append $scraped (dict "name" (printf "%s-%d" $companion.role (len $scraped)) "role" $companion.role "port" (add 8081 (len $scraped))) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $pod "scraped" $scraped -}}
{{- end -}}

{{/*
The memory that Redis needs, as `mopd check` works it out from the most that the buffer can hold.
The chart cannot read the data, so it allows for prompts of 1,024 tokens.
*/}}
{{- define "mopd.redisMemory" -}}
{{- $config := include "mopd.settings" . | fromJson -}}
{{- $sizes := (.Files.Get "mopd.json" | fromJson).buffer -}}
{{- $token := add $sizes.token_bytes (mul $sizes.candidate_bytes $config.objective.top_k) -}}
{{- $bytes := 0 -}}
{{- range $config.domains -}}
  {{- $sample := add (mul 1024 $sizes.prompt_token_bytes) (mul $token ((.).max_tokens | default $config.sampling.max_tokens)) -}}
  {{- $bytes = add $bytes (mul (.).samples_per_update $sample) -}}
{{- end -}}
{{- $held := min (add1 (div (mul (add1 $config.training.max_lag) $bytes) 1048576)) $config.buffer.max_mib -}}
{{- add $sizes.redis_base_mib (mul $sizes.redis_copies $held) }}Mi
{{- end -}}

{{/* Takes a list of maps. Maps merge, lists add up, and anything else is replaced. */}}
{{- define "mopd.layers" -}}
{{- $merged := dict -}}
{{- range $layer := . -}}
  {{- range $key, $value := deepCopy ($layer | default dict) -}}
    {{- if kindIs "map" $value }}{{ $value = mergeOverwrite (get $merged $key | default dict) $value }}{{ end -}}
    {{- if kindIs "slice" $value }}{{ $value = concat (get $merged $key | default list) $value | default list }}{{ end -}}
    {{- $_ := set $merged $key $value -}}
  {{- end -}}
{{- end -}}
{{- toJson $merged -}}
{{- end -}}

{{/* Takes a role. The roles that call it. */}}
{{- define "mopd.callers" -}}
{{- $both := list "trainer" "rollout" -}}
{{- get (dict "buffer" $both "teacher" $both "rollout" (list "trainer") "trainer" (list "rollout") "redis" (list "buffer")) . | default list | toJson -}}
{{- end -}}
