apiVersion: v1
kind: Service
metadata:
  name: spurdog
spec:
  selector:
    app.kubernetes.io/name: spurdog-router
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spurdog-router
spec:
  replicas: 1 # Each router knows only the prefixes that it has routed.
  selector:
    matchLabels:
      app.kubernetes.io/name: spurdog-router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: spurdog-router
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 135 # More than preStop plus --drain-timeout.
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: router
          image: spurdog:0.2.0
          args:
            - route
            - http://spurdog-replica-0.spurdog-replica:8000
            - http://spurdog-replica-1.spurdog-replica:8000
            - --host=0.0.0.0
            - --metrics-host=0.0.0.0
            - --metrics-port=29000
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
            - name: metrics
              containerPort: 29000
          resources:
            requests:
              cpu: 250m
              memory: 512Mi
            limits:
              memory: 2Gi
          # The router gives up on replicas that take more than 30 minutes, so it is then started again.
          startupProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM closes the port at once, so let the Service stop sending first.
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
