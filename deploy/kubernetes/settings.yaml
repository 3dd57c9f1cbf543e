# Any variable of docs/configuration.md. Secrets go in the Secret `armstream`: see docs/operations.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: armstream
  labels: { app.kubernetes.io/name: armstream }
data:
  ARMSTREAM_BROKER: kafka:9092
  ARMSTREAM_HOST: 0.0.0.0
  ARMSTREAM_PORT: "6066"
  ARMSTREAM_LOG_FORMAT: json
  # Said outright, so that a cluster with fewer than three brokers is an error.
  ARMSTREAM_REPLICATION_FACTOR: "3"
