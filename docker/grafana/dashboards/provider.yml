apiVersion: 1
providers:
  - name: limpet
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
