#!/usr/bin/env bash
# Writes the plain manifests from the chart, into this folder or the one that is named.
set -euo pipefail
out=$(realpath "${1:-$(dirname "$0")}")
cd "$(dirname "$0")/../helm"

render() {
  echo "# Generated from docker/helm/templates/$1.yaml by docker/kubernetes/generate.sh."
  helm template limpet . --values examples/vllm.yaml --show-only "templates/$1.yaml" "${@:2}" \
    --set images.router=limpet-router,images.vllm=vllm/vllm-openai \
    --set-json 'networkPolicy.alsoFrom=[{"namespaceSelector":{"matchLabels":{"kubernetes.io/metadata.name":"monitoring"}}}]' |
    grep --invert-match --extended-regexp '^(# Source:| *$)'
}

mkdir -p "$out/keda"
for name in router engine media-guard network-policy; do
  render $name >"$out/$name.yaml"
done
render autoscaling >"$out/keda/scaled-object.yaml" \
  --set pools.engine.autoscaling.enabled=true,monitoring.prometheus=http://prometheus.monitoring:9090
