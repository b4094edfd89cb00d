# Generated from docker/helm/templates/network-policy.yaml by docker/kubernetes/generate.sh.
---
# vLLM's key guards only some of its routes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: limpet-engine
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "engine"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "router"}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports: [{port: 8000}]
