# Generated from docker/helm/templates/router.yaml by docker/kubernetes/generate.sh.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
data:
  limpet.yaml: |
    clients: []
    engines:
    - k8s+http://limpet-engine:8000
    max_buffered_mb: 2048
    shutdown_grace: 300
    workers: 1
---
# All that a router may do in the cluster: see which pods a Service has.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: limpet-router}
subjects:
  - kind: ServiceAccount
    name: limpet-router
---
apiVersion: v1
kind: Service
metadata:
  name: limpet
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
spec:
  selector: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
  template:
    metadata:
      labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        # Of the settings that a router reads only as it starts, so that a change replaces it.
        checksum/config: "1cfc3879efed7ecd"
    spec:
      # Or the Service above would set LIMPET_PORT to tcp://..., and the router would not start.
      enableServiceLinks: false
      serviceAccountName: limpet-router
      automountServiceAccountToken: true
      terminationGracePeriodSeconds: 320
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
      containers:
        - name: router
          image: "limpet-router"
          args: [route, --config=/config/limpet.yaml]
          env:
            - name: LIMPET_API_KEY
              valueFrom:
                secretKeyRef: {name: "limpet-keys", key: "api-key", optional: true}
            - name: LIMPET_ENGINE_API_KEY
              valueFrom:
                secretKeyRef: {name: "limpet-keys", key: "engine-api-key", optional: false}
            - name: LIMPET_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: "limpet-keys", key: "admin-key", optional: true}
            - name: LIMPET_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: "limpet-keys", key: "metrics-key", optional: true}
          ports: [{name: http, containerPort: 8000}]
          resources:
            limits:
              memory: 3Gi
            requests:
              cpu: "1"
              memory: 3Gi
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: spool, mountPath: /tmp}
            - {name: keys, mountPath: /keys}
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
      volumes:
        - {name: config, configMap: {name: limpet-router}}
        # With several models, bodies that crowd the budget wait here: at most 4 times the budget.
        - {name: spool, emptyDir: {}}
        - {name: keys, secret: {secretName: "limpet-keys"}}
