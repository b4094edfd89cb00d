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
# All that a router may do in the cluster: see which pods and ports a Service has.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: limpet-router
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: limpet-router}
subjects:
  - kind: ServiceAccount
    name: "limpet-router"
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
      annotations:
        checksum/config: 1cfc3879efed7ecd
        prometheus.io/port: "8000"
        prometheus.io/scrape: "true"
      labels:
        app.kubernetes.io/component: router
        app.kubernetes.io/name: limpet
    spec:
      automountServiceAccountToken: true
      containers:
      - args:
        - route
        - --config=/config/limpet.yaml
        env:
        - name: LIMPET_API_KEY
          valueFrom:
            secretKeyRef:
              key: api-key
              name: limpet-keys
              optional: true
        - name: LIMPET_ENGINE_API_KEY
          valueFrom:
            secretKeyRef:
              key: engine-api-key
              name: limpet-keys
              optional: false
        - name: LIMPET_ADMIN_KEY
          valueFrom:
            secretKeyRef:
              key: admin-key
              name: limpet-keys
              optional: true
        - name: LIMPET_METRICS_KEY
          valueFrom:
            secretKeyRef:
              key: metrics-key
              name: limpet-keys
              optional: true
        image: limpet-router
        lifecycle:
          preStop:
            sleep:
              seconds: 10
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /health
            port: http
          timeoutSeconds: 5
        name: router
        ports:
        - containerPort: 8000
          name: http
        readinessProbe:
          httpGet:
            path: /health
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits:
            memory: 3Gi
          requests:
            cpu: "1"
            memory: 3Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        startupProbe:
          failureThreshold: 900
          httpGet:
            path: /ready
            port: http
          periodSeconds: 2
          timeoutSeconds: 5
        volumeMounts:
        - mountPath: /config
          name: config
        - mountPath: /tmp
          name: spool
        - mountPath: /keys
          name: keys
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: limpet-router
      terminationGracePeriodSeconds: 320
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: router
            app.kubernetes.io/name: limpet
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - configMap:
          name: limpet-router
        name: config
      - emptyDir: {}
        name: spool
      - name: keys
        secret:
          secretName: limpet-keys
