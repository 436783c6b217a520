{{- if .Values.disruptionBudget.enabled }}
{{- $hosts := (include "orchestrator.devices" . | fromJson).hosts }}
{{- /* maxUnavailable needs an owner with a scale subresource, and a RayCluster has none. */}}
{{- range $role, $kept := dict "head" 1 "worker" (sub $hosts .Values.disruptionBudget.maxUnavailableWorkers) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "orchestrator.metadata" (dict "root" $ "name" (print (include "orchestrator.name" $) "-" $role)) | nindent 2 }}
spec:
  minAvailable: {{ $kept }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "orchestrator.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
