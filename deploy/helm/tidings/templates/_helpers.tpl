{{/* Short enough for a StatefulSet's revision label, after a role is added. */}}
{{- define "tidings.name" -}}
{{- contains "tidings" .Release.Name | ternary .Release.Name (print .Release.Name "-tidings") | replace "." "-" | trunc 40 | trimAll "-" -}}
{{- end -}}

{{/* These take a dictionary of `root` and, for what belongs to one role, `role`. */}}
{{- define "tidings.selector" -}}
app.kubernetes.io/name: tidings
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{- define "tidings.labels" -}}
{{ include "tidings.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end -}}

{{/* Also takes `name`, to override the default name, and extra `labels`. */}}
{{- define "tidings.metadata" -}}
name: {{ .name | default (list (include "tidings.name" .root) .role | compact | join "-") }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels:
  {{- merge (include "tidings.labels" . | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{/* The fan-out's group instance id comes from its host name, which only a StatefulSet keeps. */}}
{{- define "tidings.kind" -}}
{{ eq . "fanout" | ternary "StatefulSet" "Deployment" }}
{{- end -}}

{{/* Strimzi creates the Kafka user only after the release exists, so the first migration cannot be a hook. */}}
{{- define "tidings.migrationIsHook" -}}
{{- if not (and .Values.strimzi.enabled .Release.IsInstall) }}true{{ end -}}
{{- end -}}

{{/* The container port, by name, that traffic from outside the cluster reaches. */}}
{{- define "tidings.externalPort" -}}
{{ .Values.exposeOperator | default false | ternary "http" "public" }}
{{- end -}}

{{- define "tidings.kubernetesName" -}}
{{- $name := regexReplaceAll "[^a-z0-9.]" (lower .) "-" -}}
{{- regexReplaceAll "[-.]*\\.[-.]*" $name "." | trimAll "-." -}}
{{- end -}}
