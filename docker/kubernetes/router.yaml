apiVersion: v1
kind: Service
metadata:
  name: limpet
  labels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: router}
spec:
  selector: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: router}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: router}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # Or the Service above would set LIMPET_PORT to tcp://..., and the router would not start.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 320  # more than preStop and LIMPET_SHUTDOWN_GRACE together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: router}
      containers:
        - name: router
          image: limpet-router
          args: [route]
          env:
            - {name: LIMPET_ENGINE, value: "dns+http://limpet-engine:8000"}
            - {name: LIMPET_MAX_BUFFERED_MB, value: "2048"}
            - {name: LIMPET_SHUTDOWN_GRACE, value: "300"}
            - name: LIMPET_API_KEY
              valueFrom:
                secretKeyRef: {name: limpet-keys, key: api-key}
            - name: LIMPET_ENGINE_API_KEY
              valueFrom:
                secretKeyRef: {name: limpet-keys, key: engine-api-key}
            - name: LIMPET_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: limpet-keys, key: admin-key, optional: true}
            # With no CPU limit it would count the node's cores. Raise this with the requests below.
            - {name: LIMPET_WORKERS, value: "1"}
          ports: [{name: http, containerPort: 8000}]
          # Memory is 1.25 times the budget, plus 100 MB.
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {memory: 3Gi}
          volumeMounts: [{name: spool, mountPath: /tmp}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # A new router must reach an engine first, so a wrong name or key stops a rollout.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          # Not /ready: with every engine down, that would take every router out of the Service,
          # and requests that could have waited in one would be refused.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # An idle router exits at once on SIGTERM, so first let every node stop sending to it.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
      # With several models, bodies that crowd the budget wait here: at most 4 times the budget.
      volumes: [{name: spool, emptyDir: {}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: router}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: limpet, app.kubernetes.io/component: router}
