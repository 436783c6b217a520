{{- define "orchestrator.cluster" -}}
{{- $pool := include "orchestrator.devices" . | fromJson -}}
{{- /* A TPU slice is one replica of several hosts. An NVLink domain of several is one group. */ -}}
{{- $hostsPerDomain := max 1 (div ($pool.domainSize | default 0) $pool.perHost) -}}
{{- $spansNvlink := and (eq $pool.kind "gpu") (gt $hostsPerDomain 1) -}}
{{- $hostsPerReplica := ternary $hostsPerDomain 1 (eq $pool.kind "tpu") -}}
{{- $hostsPerGroup := ternary $hostsPerDomain $pool.hosts $spansNvlink -}}
{{- /* Tokens and tensors do not pass through the object store, which would take 30% of memory. */ -}}
{{- $objectStore := "object-store-memory: \"268435456\"" -}}
rayVersion: {{ .Values.image.rayVersion | quote }}
authOptions: {mode: token}
headGroupSpec:
  rayStartParams:
    {{ $objectStore }}
    num-cpus: "0"
    num-gpus: "0"
  template:
    {{- include "orchestrator.pod" (dict "root" . "pool" $pool "role" "head") | nindent 4 }}
workerGroupSpecs:
  {{- range $index, $first := untilStep 0 (int $pool.hosts) (int $hostsPerGroup) }}
  {{- $name := print $pool.kind (ternary (print "-" $index) "" $spansNvlink) }}
  {{- $replicas := div (min $hostsPerGroup (sub $pool.hosts $first)) $hostsPerReplica }}
  - groupName: {{ $name }}
    replicas: {{ $replicas }}
    minReplicas: {{ $replicas }}
    maxReplicas: {{ $replicas }}
    numOfHosts: {{ $hostsPerReplica }}
    {{- if eq $pool.kind "gpu" }}
    labels:
      {{- /* Ray's own name tells neither one A100 from the other, nor a MIG slice from its GPU. */}}
      ray.io/accelerator-type: {{ $pool.name | quote }}
      {{- if $spansNvlink }}
      ray.io/gpu-domain: {{ $name }}
      {{- end }}
    {{- end }}
    rayStartParams:
      {{ $objectStore }}
    template:
      {{- include "orchestrator.pod" (dict "root" $ "pool" $pool "role" "worker") | nindent 6 }}
  {{- end }}
{{- end }}

{{- include "orchestrator.check" . }}
{{- $cluster := include "orchestrator.cluster" . | fromYaml }}
{{- with $cluster.Error }}{{ fail . }}{{ end }}
{{- /* KubeRay overlooks a change to the number of workers or to tolerations, but not to this. */}}
{{- $checksum := toJson $cluster | sha256sum | trunc 8 }}
{{- $_ := set $cluster.headGroupSpec.template.metadata.annotations "checksum/cluster" $checksum }}
{{- /* KubeRay cannot replace pods in place, so Recreate has Helm replace the whole RayService. */}}
{{- $recreates := eq .Values.upgradeStrategy "Recreate" }}
{{- $name := print (include "orchestrator.name" .) (ternary (print "-" $checksum) "" $recreates) }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- include "orchestrator.metadata" (dict "root" . "name" $name) | nindent 2 }}
spec:
  upgradeStrategy:
    type: {{ ternary "None" "NewCluster" $recreates }}
  rayClusterDeletionDelaySeconds: {{ int .Values.serving.drainTimeout }}
  serveService:
    metadata:
      name: {{ include "orchestrator.serviceName" . }}
      labels:
        {{- include "orchestrator.selector" . | nindent 8 }}
        app.kubernetes.io/component: endpoint
      {{- with .Values.service.annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      type: {{ .Values.service.type }}
      ports:
        {{- /* KubeRay selects the workers too, but only the head has a port of this name. */}}
        - {name: serve, port: {{ int .Values.service.port }}, targetPort: serve, protocol: TCP}
  serveConfigV2: |
    {{- include "orchestrator.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    {{- toYaml $cluster | nindent 4 }}
