{{/* Short enough for KubeRay, which takes 47 characters, with the suffix that Recreate adds. */}}
{{- define "orchestrator.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) }}{{ $name = print "llm-" $name }}{{ end -}}
{{- if gt (len $name) 38 -}}
  {{- $name = printf "%s-%s" (trunc 31 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "orchestrator.serviceName" -}}
{{ include "orchestrator.name" . }}-serve-svc
{{- end }}

{{- define "orchestrator.serviceAccountName" -}}
{{ .Values.serviceAccount.existingName | default (include "orchestrator.name" .) }}
{{- end }}

{{/* Pods keep KubeRay's app.kubernetes.io/name, which the TPU webhook selects them by. */}}
{{- define "orchestrator.selector" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: {{ .Chart.Name }}
{{- end }}

{{/* Takes the root, and optionally a name, labels and annotations. */}}
{{- define "orchestrator.metadata" -}}
{{- $labels := include "orchestrator.selector" .root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ .name | default (include "orchestrator.name" .root) | quote }}
{{- if not .isClusterWide }}
namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
labels: {{- merge $labels (.labels | default dict) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
