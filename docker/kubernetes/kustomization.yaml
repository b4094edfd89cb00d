# kubectl apply -k docker/kubernetes, after the steps in docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - router.yaml
  - engine.yaml
  - media-guard.yaml
  - network-policy.yaml
images:
  # Set newName to where you pushed the image of docker/router.Dockerfile.
  - {name: limpet-router, newName: registry.example/limpet-router, newTag: 0.4.0}
  - {name: vllm/vllm-openai, newTag: v0.35.0}
