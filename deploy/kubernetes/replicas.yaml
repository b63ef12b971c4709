# Gives each replica a name of its own, which the router is told.
apiVersion: v1
kind: Service
metadata:
  name: spurdog-replica
spec:
  clusterIP: None
  # The router checks health itself, and sooner than DNS would tell it.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: spurdog-replica
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: spurdog-replica
spec:
  serviceName: spurdog-replica
  replicas: 2 # router.yaml has a URL for each.
  podManagementPolicy: Parallel
  # Time for the router to find a new pod before an update takes the next one down.
  minReadySeconds: 45
  selector:
    matchLabels:
      app.kubernetes.io/name: spurdog-replica
  template:
    metadata:
      labels:
        app.kubernetes.io/name: spurdog-replica
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 130 # More than --drain-timeout.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: spurdog
          image: spurdog:0.2.0
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --host=0.0.0.0
            - --drain-timeout=120
          env:
            - name: SPURDOG_API_KEY
              valueFrom:
                secretKeyRef:
                  name: spurdog
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          # The threads and the KV pool are sized from these limits.
          resources:
            limits:
              cpu: "4"
              memory: 4Gi
          # The port opens only after the download and the compile. This allows them 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spurdog-replica
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: spurdog-replica
