# Scales the relay by its backlog. The group's lag would not do, as one stuck record makes it grow without end.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: orders-relay
spec:
  scaleTargetRef:
    name: orders-relay
  # Never 0, since the members report the backlog.
  minReplicaCount: 1
  # The topic's number of partitions. Further members would get none.
  maxReplicaCount: 12
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Members that wait out an outage are left out, as more of them would not help the service.
        query: >-
          sum(kafka_retry_backlog_records{group="orders-relay"}
          and kafka_retry_breaker_open{group="orders-relay"} == 0)
        # The backlog for each member.
        threshold: "5000"
