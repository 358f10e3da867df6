# The relay on Kubernetes. Put in your own image, addresses and names, and create its secret:
#
#   kubectl create secret generic orders-relay --from-file=client-secret
#
# docs/relay.md explains the variables.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-relay
spec:
  # No `replicas`, which keda.yaml decides.
  selector:
    matchLabels: { app: orders-relay }
  template:
    metadata:
      labels: { app: orders-relay }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # The relay finishes its calls and commits within 7 s of SIGTERM.
      terminationGracePeriodSeconds: 15
      # A service named kafka would otherwise add variables such as KAFKA_PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: relay
          image: registry.example/relay:1
          env:
            - { name: KAFKA_BOOTSTRAP_SERVER, value: "kafka:9092" }
            - { name: KAFKA_TOPIC, value: orders }
            - { name: KAFKA_GROUP_ID, value: orders-relay }
            # A new member then stops only the partitions that it takes.
            - { name: KAFKA_PARTITION_ASSIGNMENT_STRATEGY, value: cooperative-sticky }
            - { name: KAFKA_EXTERNAL_SERVICE_URL, value: "http://billing:8000/orders" }
            - { name: SERVICE_HEADER_CONTENT_TYPE, value: application/json }
            - { name: SERVICE_OAUTH_TOKEN_ENDPOINT_URL, value: "https://login.example/oauth/token" }
            - { name: SERVICE_OAUTH_CLIENT_ID, value: orders-relay }
            - { name: SERVICE_OAUTH_CLIENT_SECRET_FILE, value: /run/secrets/relay/client-secret }
            - { name: LOG_FORMAT, value: json }
          ports:
            - { name: metrics, containerPort: 9090 }
          livenessProbe:
            httpGet: { path: /health, port: metrics }
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            # With no subPath, under which a rotated secret would not arrive.
            - { name: secrets, mountPath: /run/secrets/relay, readOnly: true }
      volumes:
        - name: secrets
          secret: { secretName: orders-relay }
