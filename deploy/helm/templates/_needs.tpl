{{/*
Which services the run needs, as JSON: `rollout` (true or false) and `teachers` (a list of names).

mopd decides this, in RunConfig's `needs_rollout` and `active_teachers`, and `mopd submit` passes its answer as the
value `needs`. A plain `helm install` cannot run mopd, and must still choose the Deployments before any pod exists. So
it reads what each type of objective needs from objectives.json, which `make chart-schema` writes from mopd.

Four rules remain here, because they read the user's own settings:
  1. Held-out rows need rollout, and so do those that `strategy: auto` may hold out.
  2. A domain's teacher is the one that it names, or else the one with its name, or else the only one.
  3. A KL penalty needs the teacher that serves its reference.
  4. An extrapolated teacher needs the entry that serves its reference model.
tests/cluster_lane/test_rendering.py compares the result with mopd's for every objective.
*/}}
{{- define "mopd.needs" -}}
{{- $config := include "mopd.config" . | fromJson -}}
{{- $objective := $config.objective | default dict -}}
{{- $table := .Files.Get "objectives.json" | fromJson -}}
{{- $given := .Values.needs | default dict -}}
{{- $listed := $config.teachers | default dict -}}

{{- $isManual := and (hasKey $objective "type") (hasKey ($config.training | default dict) "learning_rate") -}}
{{- $isAuto := eq ($config.strategy | default (ternary "manual" "auto" $isManual)) "auto" -}}
{{- $alone := include "mopd.onlyTeacher" $config -}}

{{- /* A type that is not in the table may call anything, so it gets everything. */ -}}
{{- $rollout := true -}}
{{- $teachers := keys $listed -}}
{{- with $type := get $table.types ($objective.type | default $table.default) -}}
  {{- $rollout = $type.samples -}}
  {{- $teachers = list -}}
  {{- range $name, $domain := $config.domains -}}
    {{- if or ($domain).eval ($domain).holdout }}{{ $rollout = true }}{{ end -}}
    {{- if and $isAuto ($domain).train (not (hasKey $domain "holdout")) }}{{ $rollout = true }}{{ end -}}
    {{- $own := ternary $alone "" (and (not (empty ($domain).train)) (not (hasKey $listed $name))) | default $name -}}
    {{- if $type.teacher }}{{ $teachers = append $teachers (($domain).teacher | default $own) }}{{ end -}}
  {{- end -}}
  {{- range $teachers -}}
    {{- with include "mopd.reference" (list $config (toString .)) }}{{ $teachers = append $teachers . }}{{ end -}}
  {{- end -}}
  {{- if and $type.reference (float64 $objective.kl_coeff) -}}
    {{- $teachers = append $teachers ($objective.reference | default $type.reference) -}}
  {{- end -}}
{{- end -}}

{{- range $given.teachers -}}
  {{- if not (hasKey $listed .) }}{{ fail (printf "needs.teachers: there is no teacher %s under config.teachers" .) }}{{ end -}}
{{- end -}}
{{- dict "rollout" (dig "rollout" $rollout $given) "teachers" (dig "teachers" $teachers $given) | toJson -}}
{{- end -}}

{{/* Takes the config. The name of its teacher, if it has only one apart from the reference models of extrapolation. */}}
{{- define "mopd.onlyTeacher" -}}
{{- $names := keys (.teachers | default dict) -}}
{{- range $name, $teacher := .teachers -}}
  {{- with ($teacher).extrapolate }}{{ $names = without $names (toString .reference) (print $name "-reference") }}{{ end -}}
{{- end -}}
{{- if eq (len $names) 1 }}{{ first $names }}{{ end -}}
{{- end -}}
