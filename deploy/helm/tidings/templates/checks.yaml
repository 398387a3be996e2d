{{- /* Rejects invalid combinations of values. This template renders nothing. */}}
{{- $kafka := .Values.kafka }}
{{- $sasl := hasPrefix "SASL" $kafka.securityProtocol }}
{{- $usesOauth := eq $kafka.saslMechanism "OAUTHBEARER" }}
{{- $usesIam := eq $kafka.saslMechanism "AWS_MSK_IAM" }}
{{- if and $usesIam (or (ne $kafka.securityProtocol "SASL_SSL") (not $kafka.awsRegion) $kafka.username $kafka.passwordSecret.name) }}
{{- fail "AWS_MSK_IAM needs SASL_SSL in kafka.securityProtocol and kafka.awsRegion, and takes no kafka.username or kafka.passwordSecret." }}
{{- end }}
{{- if and $kafka.awsRegion (not $usesIam) }}
{{- fail "kafka.awsRegion needs AWS_MSK_IAM in kafka.saslMechanism." }}
{{- end }}
{{- if and $usesOauth (not (and $sasl $kafka.oauth.tokenUrl)) }}
{{- fail "OAUTHBEARER needs a SASL protocol in kafka.securityProtocol, and kafka.oauth.tokenUrl." }}
{{- end }}
{{- if and (values $kafka.oauth | compact) (not $usesOauth) }}
{{- fail "kafka.oauth needs OAUTHBEARER in kafka.saslMechanism." }}
{{- end }}
{{- if and (or $usesOauth $usesIam) .Values.networkPolicy.enabled (not .Values.networkPolicy.extraEgress) }}
{{- fail "The network policy would block the token server or AWS's credential endpoints: allow them in networkPolicy.extraEgress." }}
{{- end }}
{{- if and $sasl (not $usesIam) (not (and $kafka.username $kafka.passwordSecret.name)) }}
{{- fail "A SASL protocol needs kafka.username and kafka.passwordSecret.name." }}
{{- end }}
{{- if and (not $sasl) (or $kafka.username $kafka.passwordSecret.name) }}
{{- fail "kafka.username and kafka.passwordSecret need SASL_SSL or SASL_PLAINTEXT in kafka.securityProtocol." }}
{{- end }}
{{- if and (or $kafka.caSecret.name $kafka.clientSecret.name) (not (hasSuffix "SSL" $kafka.securityProtocol)) }}
{{- fail "kafka.caSecret and kafka.clientSecret need SSL or SASL_SSL in kafka.securityProtocol." }}
{{- end }}
{{- if and .Values.strimzi.enabled $sasl (ne $kafka.saslMechanism "SCRAM-SHA-512") }}
{{- fail "A Strimzi user needs SCRAM-SHA-512 in kafka.saslMechanism." }}
{{- end }}
{{- if eq (int .Values.listen.publicPort) (int .Values.listen.port) }}
{{- fail "listen.publicPort must differ from listen.port." }}
{{- end }}
{{- if and (eq .Values.service.type "ClusterIP") (eq (int .Values.listen.publicPort) (int .Values.service.port)) }}
{{- fail "listen.publicPort must differ from service.port, since a ClusterIP Service has both." }}
{{- end }}
{{- if and .Values.exposeOperator .Values.settings.operatorUrl }}
{{- fail "With exposeOperator, the operator's links use settings.publicUrl: remove settings.operatorUrl." }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "An ingress needs ingress.host." }}
{{- end }}
{{- if and (or .Values.settings.egressProxy .Values.settings.egressExempt) .Values.networkPolicy.enabled (not .Values.networkPolicy.senderEgress) }}
{{- fail "The network policy would block settings.egressProxy or settings.egressExempt: allow it in networkPolicy.senderEgress." }}
{{- end }}
{{- if and .Values.schemaRegistry.caSecret.name (not .Values.schemaRegistry.urlSecret.name) }}
{{- fail "schemaRegistry.caSecret needs schemaRegistry.urlSecret." }}
{{- end }}
{{- if and .Values.schemaRegistry.urlSecret.name .Values.networkPolicy.enabled (not .Values.networkPolicy.extraEgress) }}
{{- fail "The network policy would block the schema registry: allow it in networkPolicy.extraEgress." }}
{{- end }}
{{- if and .Values.tracing.endpoint .Values.networkPolicy.enabled (not .Values.networkPolicy.extraEgress) }}
{{- fail "The network policy would block tracing.endpoint: allow it in networkPolicy.extraEgress." }}
{{- end }}
{{- if and .Values.tracing.headersSecret.name (not .Values.tracing.endpoint) }}
{{- fail "tracing.headersSecret needs tracing.endpoint." }}
{{- end }}
{{- if and .Values.monitoring.prometheusRule.enabled (not .Values.monitoring.serviceMonitor.enabled) }}
{{- fail "monitoring.prometheusRule needs monitoring.serviceMonitor, whose labels its rules select." }}
{{- end }}
{{- range $stage := list "sequencer" "fanout" "sender" "projector" }}
{{- if gt (int (get $.Values.roles $stage).replicas) (int $.Values.settings.partitions) }}
{{- fail (printf "roles.%s.replicas is more than settings.partitions, so some pods would have no work." $stage) }}
{{- end }}
{{- end }}
