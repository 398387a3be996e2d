# docs/how-to/deploy.md explains how to install, size and scale. Only kafka.brokers has no default.

image:
  repository: tidings
  tag: "" # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# An existing Secret, with the keys database-url, master-key and operator-token.
existingSecret: tidings

kafka:
  brokers: [] # host:port
  securityProtocol: PLAINTEXT # or SSL, SASL_PLAINTEXT, SASL_SSL
  saslMechanism: SCRAM-SHA-512 # or SCRAM-SHA-256, PLAIN, OAUTHBEARER, AWS_MSK_IAM
  username: "" # for OAUTHBEARER, the client id; passwordSecret then holds the client secret
  oauth: {tokenUrl: "", scope: "", extensions: {}}
  awsRegion: "" # for AWS_MSK_IAM, whose credentials are those of the IAM role of serviceAccountName
  # Each of these names an existing Secret. The keys are those that Strimzi writes.
  passwordSecret: {name: "", key: password}
  caSecret: {name: "", key: ca.crt}
  clientSecret: {name: "", certKey: user.crt, keyKey: user.key}

database:
  # Certificates to trust, for a URL with sslmode=verify-full.
  caSecret: {name: "", key: ca.crt}

# For sources whose records have schema ids. Allow the registry in networkPolicy.extraEgress.
schemaRegistry:
  urlSecret: {name: "", key: url} # a Secret, because the URL may hold a login
  caSecret: {name: "", key: ca.crt}

receivers:
  # Certificates to trust in addition to the public CAs.
  caSecret: {name: "", key: ca.crt}

# OpenTelemetry traces. Put any other OTEL_* variable in extraEnv.
tracing:
  endpoint: "" # the base URL of an OTLP/HTTP collector; tracing is off if this is empty
  headersSecret: {name: "", key: headers} # the value of OTEL_EXPORTER_OTLP_HEADERS

# Each becomes a variable: retentionDays is TIDINGS_RETENTION_DAYS. Also publicUrl, operatorUrl, frameAncestors, brand,
# logLevel, egressProxy, egressExempt, and each kind's own, such as auditRetentionDays and messageRetryDelays.
settings:
  topicPrefix: tidings
  partitions: 24 # the maximum number of pods per stage; it can be raised later, with a short stop, but not lowered
  # replication: 3

# `port` serves the whole API, the probes and /metrics. `publicPort` serves only tenants: /v1, their dashboard and
# /openapi.json. In an IPv6 cluster the host is "[::]".
listen: {host: 0.0.0.0, port: 8080, publicPort: 8081}

# The ingress and a LoadBalancer or NodePort Service reach listen.publicPort. If true, they reach listen.port instead,
# which accepts the operator's credentials, and such a Service also exposes /admin and /metrics.
exposeOperator: false

# A role is one process on one core, so add pods rather than CPU. docs/how-to/deploy.md has the memory figures.
# A role may also replace nodeSelector, tolerations or affinity.
roles:
  api:
    replicas: 2
    resources: {requests: {cpu: 250m, memory: 192Mi}, limits: {memory: 512Mi}}
  sequencer:
    replicas: 2
    resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 768Mi}}
  fanout:
    replicas: 2
    resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 768Mi}}
  sender:
    replicas: 2
    resources: {requests: {cpu: "1", memory: 384Mi}, limits: {memory: 1536Mi}}
  projector:
    replicas: 2
    resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 768Mi}}
  housekeeper:
    replicas: 2
    resources: {requests: {cpu: 100m, memory: 192Mi}, limits: {memory: 512Mi}}

migrate:
  resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 256Mi}}

# For every pod.
extraEnv: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
serviceAccountName: "" # an existing account; its token is not mounted
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}

# The Service RELEASE-api. RELEASE-internal is always a ClusterIP for listen.port, and shares only `port`.
service:
  type: ClusterIP
  port: 80
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: "" # leave empty if the controller has the certificate
  annotations: {}
  paths: [/v1, /dashboard, /openapi.json]

networkPolicy:
  enabled: true
  apiFrom: [] # peers; empty allows any peer, since the API requires a token
  # The API serves /metrics on listen.port. With apiFrom set, a peer here that matches every pod or
  # address does not reach the API's pods, so name Prometheus to have them scraped.
  metricsFrom: [{namespaceSelector: {}}]
  # Egress rules for Kafka and PostgreSQL. By default: any address, on the brokers' ports, 5432 and 6432.
  backends: []
  # Additional egress rules for every pod, such as for Kafka's token server, AWS's credential endpoints or a trace collector.
  extraEgress: []
  # Egress rules for the sender, which otherwise reaches public addresses only.
  senderEgress: []

keda:
  enabled: false
  # host:port as KEDA reaches them from its own namespace; by default, kafka.brokers.
  # The names that the brokers advertise must resolve there too.
  brokers: []
  cpu: 700m # the target average CPU per pod
  # `lag` is Kafka records per pod. After the sequencer, one record holds up to hundreds of events.
  roles:
    sequencer: {maxReplicas: 8, lag: 50000}
    fanout: {maxReplicas: 8, lag: 5000}
    sender: {maxReplicas: 24, lag: 5000}
    projector: {maxReplicas: 8, lag: 20000}

monitoring:
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  prometheusRule: {enabled: false, labels: {}}
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

strimzi:
  enabled: false
  cluster: kafka # the name of the Kafka resource
  namespace: "" # the namespace that Strimzi's operators watch; by default, the release's
  sourceTopics: [] # the topics that sources read; the KafkaUser gets Describe and Read on each
