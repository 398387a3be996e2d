{{/* The bootstrap servers for KEDA's operator, which resolves names in its own namespace. */}}
{{- define "tidings.kedaBrokers" -}}
{{- $brokers := .Values.keda.brokers | default list -}}
{{- if not $brokers -}}
  {{- range $broker := .Values.kafka.brokers -}}
    {{- $port := splitList ":" $broker | last -}}
    {{- $host := trimSuffix (print ":" $port) $broker | lower -}}
    {{- $isLoopback := regexMatch `^(localhost|127\.[0-9.]+|\[::1\])$` $host -}}
    {{- /* `service` and `pod-0.service` resolve only in the release's namespace. */ -}}
    {{- $isUnqualified := regexMatch `^([^.:]+|[^.]+-[0-9]+\.[^.]+)$` $host -}}
    {{- $lacksNamespace := regexMatch `^[^.]+\.svc(\.cluster\.local)?$` $host -}}
    {{- if and $.Values.strimzi.enabled (regexMatch `^[^.]+-kafka-(bootstrap|brokers)$` $host) -}}
      {{- /* Strimzi advertises qualified names, and its certificates include this one. */ -}}
      {{- $broker = printf "%s.%s.svc:%s" $host $.Release.Namespace $port -}}
    {{- else if or $isLoopback $isUnqualified $lacksNamespace -}}
      {{- fail (printf "KEDA runs in another namespace, where it cannot reach %s of kafka.brokers. Use the form SERVICE.%s.svc:%s there and in the brokers' advertised.listeners, or set keda.brokers to addresses that KEDA can reach." $broker $.Release.Namespace $port) -}}
    {{- end -}}
    {{- $brokers = append $brokers $broker -}}
  {{- end -}}
{{- end -}}
{{- join "," $brokers -}}
{{- end -}}
