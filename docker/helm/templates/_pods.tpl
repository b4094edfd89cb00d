{{/*
Lays a user's settings over a pod of the chart's, and gives the result as YAML.
Takes (list $ POD LAYER...). POD is a pod template as text, whose first container is the main one.
Each LAYER is a part of the values that may have `pod` and `container`. A later one wins, and the
values' own `pod` and `container` come first of all.
*/}}
{{- define "limpet.pod" -}}
{{- $root := first . }}
{{- $pod := index . 1 | fromYaml }}
{{- with $pod.Error }}{{ fail . }}{{ end }}
{{- $selector := deepCopy $pod.metadata.labels }}
{{- $container := first $pod.spec.containers }}
{{- with $root.Values.images.pullSecrets }}{{ $_ := set $pod.spec "imagePullSecrets" . }}{{ end }}
{{- range $layer := prepend (slice . 2) $root.Values }}
{{- $fields := $layer.pod | default dict }}
{{- include "limpet.merge" (list $pod.metadata (pick $fields "annotations" "labels")) }}
{{- include "limpet.merge" (list $pod.spec (omit $fields "annotations" "labels")) }}
{{- include "limpet.merge" (list $container ($layer.container | default dict)) }}
{{- end }}
{{- /* Services and workloads find their pods by these labels, so they cannot be changed. */}}
{{- include "limpet.merge" (list $pod.metadata (dict "labels" $selector)) }}
{{- toYaml $pod }}
{{- end }}

{{/* The fields that a router or a pool takes outside `pod` and `container`, as a layer in JSON. */}}
{{- define "limpet.commonFields" -}}
{{- $given := dict }}
{{- range $name, $value := . }}{{ if $value }}{{ $_ := set $given $name $value }}{{ end }}{{ end }}
{{- $pod := pick $given "volumes" "nodeSelector" "tolerations" "affinity" }}
{{- dict "pod" $pod "container" (pick $given "env" "volumeMounts" "resources") | toJson }}
{{- end }}

{{/*
Takes (list OURS THEIRS), and changes OURS. Maps are merged, and a null removes a field. Objects
are added to a list, each in place of ours with the same identity. Any other value replaces ours.
*/}}
{{- define "limpet.merge" -}}
{{- $ours := first . }}
{{- range $name, $value := last . }}
{{- $old := get $ours $name }}
{{- if kindIs "invalid" $value }}
{{- $_ := unset $ours $name }}
{{- else if kindIs "map" $value }}
{{- if not (kindIs "map" $old) }}{{ $_ := set $ours $name dict }}{{ end }}
{{- include "limpet.merge" (list (get $ours $name) $value) }}
{{- else if and (kindIs "slice" $old) $old (kindIs "map" (first $old)) }}
{{- $replaced := list }}
{{- range $value }}{{ $replaced = append $replaced (include "limpet.identity" .) }}{{ end }}
{{- $kept := list }}
{{- range $old }}
{{- if not (has (include "limpet.identity" .) $replaced) }}{{ $kept = append $kept . }}{{ end }}
{{- end }}
{{- /* Theirs come last, since a variable can refer only to those before it. */}}
{{- $_ := set $ours $name (concat $kept $value) }}
{{- else }}
{{- $_ := set $ours $name $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* What no two objects in one of a pod's lists may share. */}}
{{- define "limpet.identity" -}}
{{- if .mountPath }}{{ clean .mountPath }}{{ else }}{{ .name | default .topologyKey | default (toJson .) }}{{ end }}
{{- end }}

{{/* Takes (list $ GROUP). OpenShift gives each namespace its own IDs, and refuses any others. */}}
{{- define "limpet.podSecurity" -}}
runAsNonRoot: true
{{- if not ((first .).Capabilities.APIVersions.Has "security.openshift.io/v1") }}
runAsUser: 10001
runAsGroup: {{ last . }}
fsGroup: 10001
{{- end }}
fsGroupChangePolicy: OnRootMismatch
seccompProfile: {type: RuntimeDefault}
{{- end }}
