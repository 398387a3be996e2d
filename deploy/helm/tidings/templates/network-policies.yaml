{{- define "tidings.backendEgress" -}}
- ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
{{- with .Values.networkPolicy.backends }}
{{ toYaml . }}
{{- else }}
{{- $ports := list "5432" "6432" }}
{{- range .Values.kafka.brokers }}
{{- $ports = append $ports (splitList ":" . | last) }}
{{- end }}
- ports:
    {{- range uniq $ports }}
    - {port: {{ . }}, protocol: TCP}
    {{- end }}
{{- end }}
{{- with .Values.networkPolicy.extraEgress }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* As JSON, the peers of metricsFrom that match neither every pod nor every address. */}}
{{- define "tidings.specificMetricsPeers" -}}
{{- $peers := list }}
{{- range $peer := .Values.networkPolicy.metricsFrom }}
{{- $selectorTerms := concat (values ($peer.namespaceSelector | default dict)) (values ($peer.podSelector | default dict)) | compact }}
{{- $matchesAllPods := and (hasKey $peer "namespaceSelector") (not $selectorTerms) }}
{{- if not (or $matchesAllPods (dig "ipBlock" "cidr" "" $peer | hasSuffix "/0")) }}
{{- $peers = append $peers $peer }}
{{- end }}
{{- end }}
{{- toJson $peers }}
{{- end -}}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidings.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tidings.selector" (dict "root" .) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    {{- include "tidings.backendEgress" . | nindent 4 }}
{{- with $policy.metricsFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidings.metadata" (dict "root" $ "role" "metrics") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tidings.selector" (dict "root" $) | nindent 6 }}
    # Policies are additive, and the API's port also serves /metrics.
    matchExpressions: [{key: app.kubernetes.io/component, operator: NotIn, values: [api]}]
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson . }}
      ports: [{port: http}]
{{- end }}
---
{{- $api := dict "root" . "role" "api" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidings.metadata" $api | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tidings.selector" $api | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      {{- with $policy.apiFrom }}
      from: {{ concat . (include "tidings.specificMetricsPeers" $ | fromJsonArray) | toJson }}
      {{- end }}
    - ports: [{port: public}]
      {{- with $policy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
---
{{- $sender := dict "root" . "role" "sender" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidings.metadata" $sender | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tidings.selector" $sender | nindent 6 }}
  policyTypes: [Egress]
  egress:
    {{- if not .Values.settings.egressProxy }}
    # A second layer behind the sender's own IP address policy. An approved origin may have any port.
    - ports: [{protocol: TCP}]
      to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 127.0.0.0/8, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: {cidr: "2000::/3"}
    {{- end }}
    {{- with $policy.senderEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- if include "tidings.migrationIsHook" . }}
---
{{- $migrate := dict "root" . "role" "migrate" }}
# The hook runs before the policies above are made or changed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tidings.metadata" $migrate | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  podSelector:
    matchLabels:
      {{- include "tidings.selector" $migrate | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    {{- include "tidings.backendEgress" . | nindent 4 }}
{{- end }}
{{- end }}
