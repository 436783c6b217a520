apiVersion: 1
providers:
  - name: dcp-orchestrator
    type: file
    options:
      path: /dashboards
