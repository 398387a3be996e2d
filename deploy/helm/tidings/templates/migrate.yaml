{{- $this := dict "root" . "role" "migrate" }}
{{- $pod := include "tidings.pod" $this }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- if include "tidings.migrationIsHook" . }}
  {{- include "tidings.metadata" $this | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  {{- else }}
  {{- /* A Job's pod template is immutable, so a changed template needs a new Job name. */}}
  {{- $name := printf "%s-migrate-%s" (include "tidings.name" .) (sha256sum $pod | trunc 8) }}
  {{- include "tidings.metadata" (dict "root" . "role" "migrate" "name" $name) | nindent 2 }}
  {{- end }}
spec:
  backoffLimit: 6
  template:
    {{- $pod | nindent 4 }}
