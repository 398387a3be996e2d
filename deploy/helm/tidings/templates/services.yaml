{{- $api := dict "root" . "role" "api" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "tidings.metadata" $api | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ports:
    {{- if eq .Values.service.type "ClusterIP" }}
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
    - {name: public, port: {{ int .Values.listen.publicPort }}, targetPort: public}
    {{- else }}
    - {name: http, port: {{ int .Values.service.port }}, targetPort: {{ include "tidings.externalPort" . }}}
    {{- end }}
  selector:
    {{- include "tidings.selector" $api | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidings.metadata" (dict "root" . "role" "internal") | nindent 2 }}
spec:
  type: ClusterIP
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
  selector:
    {{- include "tidings.selector" $api | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tidings.metadata" (dict "root" . "role" "metrics") | nindent 2 }}
spec:
  clusterIP: None
  ports:
    - {name: http, port: {{ int .Values.listen.port }}, targetPort: http}
  selector:
    {{- include "tidings.selector" (dict "root" .) | nindent 4 }}
