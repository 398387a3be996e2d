{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tidings.metadata" (dict "root" $ "role" "api") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ quote . }}
            {{- /* ingress-nginx refuses a dot in a path of any other type. */}}
            pathType: {{ contains "." . | ternary "ImplementationSpecific" "Prefix" }}
            backend:
              service:
                name: {{ include "tidings.name" $ }}-api
                {{- /* A Service of any other type has one port, which targets tidings.externalPort. */}}
                port: {name: {{ eq $.Values.service.type "ClusterIP" | ternary (include "tidings.externalPort" $) "http" }}}
          {{- end }}
{{- end }}
{{- end }}
