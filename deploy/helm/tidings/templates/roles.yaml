{{- range $role, $own := .Values.roles }}
{{- $this := dict "root" $ "role" $role }}
{{- $kind := include "tidings.kind" $role }}
---
apiVersion: apps/v1
kind: {{ $kind }}
metadata:
  {{- include "tidings.metadata" $this | nindent 2 }}
spec:
  {{- if not (and $.Values.keda.enabled (get $.Values.keda.roles $role)) }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  minReadySeconds: 5 # so that one rebalance has settled before the next begins
  {{- if eq $kind "StatefulSet" }}
  serviceName: {{ include "tidings.name" $ }}-metrics
  podManagementPolicy: Parallel
  {{- else }}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  {{- end }}
  selector:
    matchLabels:
      {{- include "tidings.selector" $this | nindent 6 }}
  template:
    {{- include "tidings.pod" $this | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tidings.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  # Pods are unready while Kafka or PostgreSQL is unavailable, which must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tidings.selector" $this | nindent 6 }}
{{- end }}
