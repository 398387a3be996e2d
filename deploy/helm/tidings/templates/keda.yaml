{{- if .Values.keda.enabled }}
{{- $kafka := .Values.kafka }}
{{- $name := include "tidings.name" . }}
{{- $sasl := hasPrefix "SASL" $kafka.securityProtocol }}
{{- $usesIam := eq $kafka.saslMechanism "AWS_MSK_IAM" }}
{{- $secrets := list }}
{{- if $kafka.username }}
{{- $secrets = append $secrets (merge (dict "parameter" "password") $kafka.passwordSecret) }}
{{- end }}
{{- if $kafka.caSecret.name }}
{{- $secrets = append $secrets (merge (dict "parameter" "ca") $kafka.caSecret) }}
{{- end }}
{{- with $kafka.clientSecret }}{{ if .name }}
{{- $secrets = append $secrets (dict "parameter" "cert" "name" .name "key" .certKey) }}
{{- $secrets = append $secrets (dict "parameter" "key" "name" .name "key" .keyKey) }}
{{- end }}{{ end }}
{{- if or $secrets $usesIam }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "tidings.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- with $secrets }}
  secretTargetRef:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- if $usesIam }}
  podIdentity: {provider: aws} # the IAM role of KEDA's operator
  {{- else if $sasl }}
  env:
    - {parameter: username, name: TIDINGS_KAFKA_USERNAME}
    {{- if $kafka.oauth.tokenUrl }}
    - {parameter: oauthTokenEndpointUri, name: TIDINGS_KAFKA_OAUTH_TOKEN_URL}
    {{- end }}
    {{- if $kafka.oauth.scope }}
    - {parameter: scopes, name: TIDINGS_KAFKA_OAUTH_SCOPE}
    {{- end }}
    {{- if $kafka.oauth.extensions }}
    - {parameter: oauthExtensions, name: TIDINGS_KAFKA_OAUTH_EXTENSIONS}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $role, $scaling := .Values.keda.roles }}
{{- if $scaling }}
{{- $least := max 1 (get $.Values.roles $role).replicas }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tidings.metadata" (dict "root" $ "role" $role) | nindent 2 }}
spec:
  scaleTargetRef:
    kind: {{ include "tidings.kind" $role }}
    name: {{ $name }}-{{ $role }}
  # Never zero: pending retries are in PostgreSQL and cause no consumer lag.
  minReplicaCount: {{ $least }}
  maxReplicaCount: {{ min $scaling.maxReplicas $.Values.settings.partitions | max $least }}
  advanced:
    horizontalPodAutoscalerConfig:
      # Each scaling step causes a rebalance, which briefly pauses the whole stage.
      behavior:
        scaleUp: {stabilizationWindowSeconds: 60}
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    - type: kafka
      metadata:
        bootstrapServers: {{ include "tidings.kedaBrokers" $ | quote }}
        consumerGroup: {{ printf "%s.%s" $.Values.settings.topicPrefix $role | quote }}
        lagThreshold: {{ int $scaling.lag | quote }}
        {{- if hasSuffix "SSL" $kafka.securityProtocol }}
        tls: enable
        {{- end }}
        {{- if $sasl }}
        sasl: {{ get (dict "PLAIN" "plaintext" "SCRAM-SHA-256" "scram_sha256" "SCRAM-SHA-512" "scram_sha512" "OAUTHBEARER" "oauthbearer" "AWS_MSK_IAM" "oauthbearer") $kafka.saslMechanism }}
        {{- end }}
        {{- if $usesIam }}
        saslTokenProvider: aws_msk_iam
        awsRegion: {{ quote $kafka.awsRegion }}
        {{- end }}
      {{- if or $secrets $usesIam }}
      authenticationRef: {name: {{ $name }}}
      {{- end }}
    # Lag falls to zero once there are enough pods. The CPU trigger prevents scaling in while they are busy.
    - type: cpu
      metricType: AverageValue
      metadata: {value: {{ quote $.Values.keda.cpu }}}
{{- end }}
{{- end }}
{{- end }}
