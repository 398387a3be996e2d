{{- /*
files/topics.json comes from streams/topics.toml, and a test checks that they agree. To regenerate it:
  TIDINGS_PARTITIONS=1024 tidings topics --json | python -m json.tool --indent 2 > deploy/helm/tidings/files/topics.json
1024 is the maximum, so only a topic with a fixed count has fewer partitions there than a release requests.
*/}}
{{- if .Values.strimzi.enabled }}
{{- $plan := .Files.Get "files/topics.json" | fromJson }}
{{- $prefix := .Values.settings.topicPrefix }}
{{- $replicas := .Values.settings.replication | default 3 | int }}
{{- $common := dict "root" . "namespace" .Values.strimzi.namespace "labels" (dict "strimzi.io/cluster" .Values.strimzi.cluster) }}
{{- range $plan.topics }}
{{- $topic := print $prefix (trimPrefix "tidings" .name) }}
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  {{- include "tidings.metadata" (merge (dict "name" (include "tidings.kubernetesName" $topic)) $common) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # Strimzi deletes a topic's records with its resource
spec:
  topicName: {{ quote $topic }}
  partitions: {{ min .partitions $.Values.settings.partitions }}
  replicas: {{ $replicas }}
  config:
    {{- set .config "min.insync.replicas" (ge $replicas 3 | ternary "2" "1") | toYaml | nindent 4 }}
{{- end }}
{{- if or .Values.kafka.username .Values.kafka.clientSecret.name }}
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaUser
metadata:
  {{- /* Strimzi names a user's Secret after it. */}}
  {{- include "tidings.metadata" (merge (dict "name" (.Values.kafka.username | default .Values.kafka.clientSecret.name)) $common) | nindent 2 }}
spec:
  authentication:
    type: {{ .Values.kafka.username | empty | ternary "tls" "scram-sha-512" }}
  authorization:
    type: simple
    acls:
      {{- range $plan.acls }}
      - resource:
          type: {{ .resource }}
          name: {{ print $prefix (trimPrefix "tidings" .name) | quote }}
          patternType: literal
        operations: {{ toJson .operations }}
      {{- end }}
      {{- range .Values.strimzi.sourceTopics | default list | uniq | sortAlpha }}
      - resource:
          type: topic
          name: {{ quote . }}
          patternType: literal
        operations: [Describe, Read]
      {{- end }}
{{- end }}
{{- end }}
