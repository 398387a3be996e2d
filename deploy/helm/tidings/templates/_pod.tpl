{{/* The pod of a role, or of `migrate`. Each template takes a dictionary of `root` and `role`. */}}

{{/* The files that this pod needs, by the variable that names each. */}}
{{- define "tidings.files" -}}
{{- $values := .root.Values -}}
{{- with $values.kafka.caSecret }}{{ if .name }}
TIDINGS_KAFKA_CA_FILE: {secret: {{ .name | quote }}, key: {{ .key | quote }}, path: kafka-ca.crt}
{{- end }}{{ end }}
{{- with $values.kafka.clientSecret }}{{ if .name }}
TIDINGS_KAFKA_CERT_FILE: {secret: {{ .name | quote }}, key: {{ .certKey | quote }}, path: kafka.crt}
TIDINGS_KAFKA_KEY_FILE: {secret: {{ .name | quote }}, key: {{ .keyKey | quote }}, path: kafka.key}
{{- end }}{{ end }}
{{- with $values.database.caSecret }}{{ if .name }}
PGSSLROOTCERT: {secret: {{ .name | quote }}, key: {{ .key | quote }}, path: database-ca.crt}
{{- end }}{{ end }}
{{- if has .role (list "api" "sequencer") }}{{ with $values.schemaRegistry.caSecret }}{{ if .name }}
TIDINGS_SCHEMA_REGISTRY_CA_FILE: {secret: {{ .name | quote }}, key: {{ .key | quote }}, path: schema-registry-ca.crt}
{{- end }}{{ end }}{{ end }}
{{- with $values.receivers.caSecret }}{{ if .name }}
TIDINGS_CA_FILE: {secret: {{ .name | quote }}, key: {{ .key | quote }}, path: receivers-ca.crt}
{{- end }}{{ end }}
{{- end -}}

{{- define "tidings.env" -}}
{{- $values := .root.Values -}}
{{- $kafka := $values.kafka -}}
{{- $plain := dict "listen" (printf "%s:%d" $values.listen.host (int $values.listen.port)) "kafkaBrokers" $kafka.brokers "kafkaSecurityProtocol" $kafka.securityProtocol -}}
{{- $plain = merge $plain $values.settings -}}
{{- if and $values.ingress.enabled (not $plain.publicUrl) -}}
  {{- $_ := set $plain "publicUrl" (print "https://" $values.ingress.host) -}}
{{- end -}}
{{- $secret := dict "DATABASE_URL" (dict "name" $values.existingSecret "key" "database-url") -}}
{{- if hasPrefix "SASL" $kafka.securityProtocol -}}
  {{- $_ := set $plain "kafkaSaslMechanism" $kafka.saslMechanism -}}
{{- end -}}
{{- if $kafka.username -}}
  {{- $_ := set $plain "kafkaUsername" $kafka.username -}}
  {{- $_ := set $secret "KAFKA_PASSWORD" $kafka.passwordSecret -}}
{{- end -}}
{{- $extensions := list -}}
{{- range $name, $value := $kafka.oauth.extensions -}}
  {{- $extensions = append $extensions (print $name "=" $value) -}}
{{- end -}}
{{- range $name, $value := dict "kafkaOauthTokenUrl" $kafka.oauth.tokenUrl "kafkaOauthScope" $kafka.oauth.scope "kafkaOauthExtensions" $extensions -}}
  {{- if $value }}{{ $_ := set $plain $name $value }}{{ end -}}
{{- end -}}
{{- /* `migrate` checks the key, so that a wrong one stops an upgrade before any pod is replaced. */ -}}
{{- if has .role (list "api" "sender" "migrate") -}}
  {{- $_ := set $secret "MASTER_KEY" (dict "name" $values.existingSecret "key" "master-key") -}}
{{- end -}}
{{- if and $values.schemaRegistry.urlSecret.name (has .role (list "api" "sequencer")) -}}
  {{- $_ := set $secret "SCHEMA_REGISTRY_URL" $values.schemaRegistry.urlSecret -}}
{{- end -}}
{{- if eq .role "api" -}}
  {{- $_ := set $secret "OPERATOR_TOKEN" (dict "name" $values.existingSecret "key" "operator-token") -}}
  {{- /* Also with exposeOperator, so that every pod has the port before the Service switches to it. */ -}}
  {{- $_ := set $plain "publicListen" (printf "%s:%d" $values.listen.host (int $values.listen.publicPort)) -}}
  {{- if and $values.exposeOperator $plain.publicUrl -}}
    {{- $_ := set $plain "operatorUrl" $plain.publicUrl -}}
  {{- end -}}
{{- else -}}
  {{- $_ := unset $plain "operatorUrl" -}}
{{- end -}}
- name: TMPDIR
  value: /tmp
{{- range $name, $value := $plain }}
- name: TIDINGS_{{ snakecase $name | upper }}
  {{- /* Kubernetes would expand $(NAME). */}}
  value: {{ join "," $value | replace "$" "$$" | quote }}
{{- end }}
{{- range $name, $source := $secret }}
- name: TIDINGS_{{ $name }}
  valueFrom:
    secretKeyRef: {{ toJson $source }}
{{- end }}
{{- range $name, $file := include "tidings.files" . | fromYaml }}
- name: {{ $name }}
  value: /etc/tidings/{{ $file.path }}
{{- end }}
{{- with $kafka.awsRegion }}
- name: AWS_REGION
  value: {{ quote . }}
{{- end }}
{{- if and $values.tracing.endpoint (has .role (list "api" "sequencer" "fanout" "sender")) }}
- name: OTEL_EXPORTER_OTLP_ENDPOINT
  value: {{ $values.tracing.endpoint | replace "$" "$$" | quote }}
{{- with $values.tracing.headersSecret }}{{ if .name }}
- name: OTEL_EXPORTER_OTLP_HEADERS
  valueFrom:
    secretKeyRef: {{ toJson . }}
{{- end }}{{ end }}
{{- end }}
{{- with $values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "tidings.pod" -}}
{{- $values := .root.Values -}}
{{- $serves := ne .role "migrate" -}}
{{- $own := get $values.roles .role | default $values.migrate -}}
{{- $files := include "tidings.files" . | fromYaml -}}
metadata:
  labels:
    {{- merge (include "tidings.labels" . | fromYaml) $values.podLabels | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  # A Service named tidings-something would otherwise set TIDINGS_* variables.
  enableServiceLinks: false
  securityContext:
    {{- toYaml $values.podSecurityContext | nindent 4 }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "serviceAccountName" }}
  {{- with get $own $field | default (get $values $field) }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- if $serves }}
  terminationGracePeriodSeconds: 80 # a sender stops within 75 s, and any other role within 30 s
  topologySpreadConstraints:
    {{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - topologyKey: {{ $key }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "tidings.selector" $ | nindent 10 }}
    {{- end }}
  {{- else }}
  restartPolicy: Never
  {{- end }}
  containers:
    - name: {{ .role }}
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: [tidings]
      args: {{ $serves | ternary (list "run" .role) (list "migrate") | toJson }}
      env:
        {{- include "tidings.env" . | nindent 8 }}
      resources:
        {{- toYaml $own.resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $files }}
        - {name: certificates, mountPath: /etc/tidings, readOnly: true}
        {{- end }}
      {{- if $serves }}
      ports:
        - {name: http, containerPort: {{ int $values.listen.port }}}
        {{- if eq .role "api" }}
        - {name: public, containerPort: {{ int $values.listen.publicPort }}}
        {{- end }}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 60
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        periodSeconds: 5
        timeoutSeconds: 3
        failureThreshold: 2
      # A fallback: the supervisor itself restarts a worker that has been stalled for 90 s.
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 12
      {{- end }}
      {{- if eq .role "api" }}
      lifecycle:
        preStop:
          sleep: {seconds: 5} # until load balancers have deregistered the pod
      {{- end }}
  volumes:
    # Heartbeat and metrics files are written here, and must not block on the node's disk.
    - name: tmp
      emptyDir: {medium: Memory, sizeLimit: 128Mi}
    {{- with $files }}
    - name: certificates
      projected:
        defaultMode: 288 # 0440
        sources:
          {{- range . }}
          - secret:
              name: {{ quote .secret }}
              items: [{key: {{ quote .key }}, path: {{ .path }}}]
          {{- end }}
    {{- end }}
{{- end -}}
