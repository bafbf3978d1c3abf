{{/*
Who runs where, as mopd/prepare/topology.py decides it. A plain `helm install` cannot run mopd, and must still choose the
Deployments before any pod exists. So the rules that read the user's own settings are in this file, and all that does not
depend on those comes from mopd.json, which `make chart-schema` writes from mopd.

tests/cluster_lane/test_topology.py compares the result with what `mopd run` starts.
*/}}

{{/*
A JSON list of the roles that run a model. Each has `role`, its `sections` of the config, and their `config`, and
`takesTurns` if it shares its GPUs so. Under `placement: turns`, those are not in the list, but the trainer's `companions`.
Helm sees no model and no GPU, so `placement: auto` is `apart`.
*/}}
{{- define "mopd.roles" -}}
{{- $settings := include "mopd.settings" . | fromJson -}}
{{- $needs := include "mopd.needs" . | fromJson -}}
{{- $roles := list (dict "role" "trainer" "sections" (list "training") "config" $settings.training) -}}
{{- if $needs.rollout }}{{ $roles = append $roles (dict "role" "rollout" "sections" (list "rollout") "config" $settings.rollout) }}{{ end -}}

{{- /* Adapters on one base share a copy of it, as do equal reference models. Models take turns if these settings are equal. */ -}}
{{- $canTakeTurns := (.Files.Get "mopd.json" | fromJson).engines_that_take_turns -}}
{{- $services := dict -}}
{{- range $name, $teacher := $settings.teachers -}}
  {{- if and (has $name $needs.teachers) (not $teacher.address) -}}
    {{- $base := list (omit $teacher "adapter" "adapter_revision") (empty $teacher.adapter) | toJson -}}
    {{- $model := ternary $base $name (or (not (empty $teacher.adapter)) (has $name $needs.references)) -}}
    {{- $mayShare := and (has $settings.placement (list "teacher_turns" "turns")) (has $teacher.engine.type $canTakeTurns) (not $teacher.engine.url) -}}
    {{- $key := ternary (pick $teacher "engine" "replicas" "gpus" | toJson) $model $mayShare -}}
    {{- if not (hasKey $services $key) -}}
      {{- $_ := set $services $key (dict "role" "teacher" "teacher" $name "teachers" list "sections" list "config" $teacher "model" $model) -}}
      {{- $roles = append $roles (get $services $key) -}}
    {{- end -}}
    {{- $service := get $services $key -}}
    {{- $_ := set $service "teachers" (append $service.teachers $name) -}}
    {{- $_ := set $service "sections" (append $service.sections (print "teachers." $name)) -}}
    {{- if ne $model $service.model }}{{ $_ := set $service "takesTurns" true }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if eq (toString $settings.placement) "turns" }}{{ include "mopd.joinTrainer" $roles }}{{ else }}{{ toJson $roles }}{{ end -}}
{{- end -}}

{{/* Takes the roles. Kubernetes gives a GPU to one container, so all move into the trainer's, except teachers at a server. */}}
{{- define "mopd.joinTrainer" -}}
{{- $roles := list (first .) -}}
{{- $companions := list -}}
{{- range rest . -}}
  {{- if and .teacher .config.engine.url }}{{ $roles = append $roles . }}{{ else }}{{ $companions = append $companions (set . "takesTurns" true) }}{{ end -}}
{{- end -}}
{{- range prepend $companions (first .) -}}
  {{- if and (kindIs "slice" .config.gpus) .config.gpus -}}
    {{- fail (printf "config.%s.gpus: with `placement: turns` the pod's GPUs are shared by all, so remove this list" (first .sections)) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set (set (first .) "companions" $companions) "takesTurns" true -}}
{{- toJson $roles -}}
{{- end -}}

{{/*
What the run calls, as JSON: `rollout` (true or false), `teachers` and the `references` among them (lists of names), and
`routes` (each domain's teacher). The value `needs`, which `mopd submit` sets, replaces the first two.
*/}}
{{- define "mopd.needs" -}}
{{- $config := include "mopd.config" . | fromJson -}}
{{- $mopd := .Files.Get "mopd.json" | fromJson -}}
{{- $objective := $config.objective | default dict -}}
{{- $given := .Values.needs | default dict -}}
{{- $listed := $config.teachers | default dict -}}
{{- $type := get $mopd.objectives ($objective.type | default $mopd.defaults.objective.type) | default dict -}}

{{- $isManual := and (hasKey $objective "type") (hasKey ($config.training | default dict) "learning_rate") -}}
{{- $isAuto := eq ($config.strategy | default (ternary "manual" "auto" $isManual)) "auto" -}}
{{- $alone := include "mopd.onlyTeacher" (list $ $listed) -}}
{{- $penalty := and $type.reference (float64 $objective.kl_coeff) ($objective.reference | default $type.reference) -}}

{{- /* A type that is not in the table may call anything, so it gets everything. */ -}}
{{- $rollout := or (empty $type) $type.samples -}}
{{- $routes := dict -}}
{{- range $name, $domain := $config.domains -}}
  {{- /* Held-out rows need rollout, and so do those that `strategy: auto` may hold out. */ -}}
  {{- if or ($domain).eval ($domain).holdout (and $isAuto ($domain).train (not (hasKey $domain "holdout"))) }}{{ $rollout = true }}{{ end -}}
  {{- /* A domain's teacher is the one that it names, or else the one with its name, or else the only one. */ -}}
  {{- $own := and ($domain).train (not (hasKey $listed $name)) $alone | default $name -}}
  {{- if or $penalty (empty $type) $type.teacher }}{{ $_ := set $routes $name (or $penalty ($domain).teacher $own | toString) }}{{ end -}}
{{- end -}}

{{- $teachers := ternary (keys $listed) (values $routes) (empty $type) -}}
{{- /* It teaches the domains that are kept from the student's earlier run, which only the pods can read. */ -}}
{{- if and $type.teacher (hasKey $listed "earlier") }}{{ $teachers = append $teachers "earlier" }}{{ end -}}
{{- $references := list -}}
{{- range ternary list $teachers (not (empty $penalty)) -}}
  {{- with include "mopd.reference" (list $ $listed .) }}{{ $references = append $references . }}{{ end -}}
{{- end -}}

{{- range $given.teachers -}}
  {{- if not (hasKey $listed .) }}{{ fail (printf "needs.teachers: there is no teacher %s under config.teachers" .) }}{{ end -}}
{{- end -}}
{{- $teachers = dig "teachers" (concat $teachers $references) $given -}}
{{- dict "rollout" (dig "rollout" $rollout $given) "teachers" $teachers "references" $references "routes" $routes | toJson -}}
{{- end -}}

{{/* Takes (list $ TEACHERS). The name of the teacher, if there is only one apart from the reference models. */}}
{{- define "mopd.onlyTeacher" -}}
{{- $suffix := ((first .).Files.Get "mopd.json" | fromJson).references.suffix -}}
{{- $names := keys (last .) -}}
{{- range $name, $teacher := last . -}}
  {{- with ($teacher).extrapolate }}{{ $names = without $names (toString .reference) (print $name $suffix) }}{{ end -}}
{{- end -}}
{{- if eq (len $names) 1 }}{{ first $names }}{{ end -}}
{{- end -}}

{{/* Takes (list $ TEACHERS NAME). The entry that serves the model which this teacher is extrapolated from, if it is. */}}
{{- define "mopd.reference" -}}
{{- $teachers := index . 1 -}}
{{- with (get $teachers (last .) | default dict).extrapolate -}}
  {{- if and .reference (ne (float64 (.factor | default 0)) 1.0) -}}
    {{- $suffix := ((first $).Files.Get "mopd.json" | fromJson).references.suffix -}}
    {{- ternary .reference (print (last $) $suffix) (hasKey $teachers (toString .reference)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list $ POD). One pod's GPUs. Roles that take turns need as many as the largest of them. */}}
{{- define "mopd.gpus" -}}
{{- $pod := last . -}}
{{- $config := $pod.config | default dict -}}
{{- $needed := ($config.engine).tensor_parallel | default 1 | int -}}
{{- if eq $pod.role "trainer" -}}
  {{- if and $pod.takesTurns (gt (int $pod.nodes) 1) -}}
    {{- fail "trainer.nodes: with `placement: turns` the roles share one pod, so it must be 1" -}}
  {{- end -}}
  {{- if mod $config.ranks $pod.nodes -}}
    {{- fail (printf "trainer.nodes: %v pods cannot share config.training.ranks (%d) evenly" $pod.nodes (int $config.ranks)) -}}
  {{- end -}}
  {{- $needed = div $config.ranks $pod.nodes | int -}}
{{- end -}}
{{- $wanted := ternary 0 $needed (not (include "mopd.usesGpus" $config)) -}}
{{- $byRole := dict -}}
{{- range $pod.companions -}}
  {{- if include "mopd.usesGpus" .config -}}
    {{- $_ := set $byRole .role (mul .config.replicas ((.config.engine).tensor_parallel | default 1) | add (get $byRole .role | default 0)) -}}
    {{- $wanted = max $wanted (get $byRole .role) -}}
    {{- $needed = $wanted -}}
  {{- end -}}
{{- end -}}
{{- if hasKey $pod "gpus" -}}
  {{- if and $pod.gpus (lt (int $pod.gpus) $needed) -}}
    {{- fail (printf "%s.gpus: %v is too few, since config.%s puts %d in each pod" $pod.role $pod.gpus (ternary "placement" $pod.section (not (empty $byRole))) $needed) -}}
  {{- end -}}
  {{- $pod.gpus -}}
{{- else if (first .).Values.gpu.enabled -}}
  {{- $wanted -}}
{{- end -}}
{{- end -}}

{{/* Takes a role's section of the config. */}}
{{- define "mopd.usesGpus" -}}
{{ if not (or (eq .device "cpu") (eq (.engine).device "cpu") (.engine).url (has (toJson .gpus) (list "0" "[]"))) }}true{{ end }}
{{- end -}}
