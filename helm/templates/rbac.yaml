{{- if not .Values.serviceAccount.existingName }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "orchestrator.metadata" (dict "root" . "annotations" .Values.serviceAccount.annotations) | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
{{- if .Values.rbac.inventory }}
{{- $name := printf "%s:%s:%s" .Chart.Name .Release.Namespace .Release.Name }}
{{- $metadata := include "orchestrator.metadata" (dict "root" . "name" $name "isClusterWide" true) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "orchestrator.serviceAccountName" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
