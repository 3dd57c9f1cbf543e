# Workers keep nothing on disk, so they are a Deployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: armstream
  labels: &labels { app.kubernetes.io/name: armstream }
spec:
  replicas: 2
  selector:
    matchLabels: *labels
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  minReadySeconds: 10
  template:
    metadata:
      labels: *labels
    spec:
      # The Service's link would set ARMSTREAM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: worker
          image: armstream:0.2.0 # build deploy/Dockerfile, push it, and name it here
          args: [worker]
          envFrom:
            - configMapRef: { name: armstream }
            - secretRef: { name: armstream }
          ports:
            - { name: http, containerPort: 6066 }
          # A worker uses one core. Memory grows with the units of running experiments.
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          # The port opens once the engine is compiled.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # A rebalance makes all workers unready for a moment, which must not empty the Service.
          # Nor must an outage of Kafka: with ?partly, a worker stays to answer for ended experiments.
          readinessProbe:
            httpGet: { path: "/readyz?partly", port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 4
          lifecycle:
            # Requests keep arriving until every proxy has heard that the pod is going.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: kafka-tls, mountPath: /etc/armstream/tls, readOnly: true }
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
        - name: kafka-tls
          secret: { secretName: armstream-kafka-tls, optional: true }
---
apiVersion: v1
kind: Service
metadata:
  name: armstream
  labels: &labels { app.kubernetes.io/name: armstream }
spec:
  selector: *labels
  ports:
    - { name: http, port: 6066, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: armstream
  labels: &labels { app.kubernetes.io/name: armstream }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: *labels
