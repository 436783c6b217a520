{{/*
`devices`, read as the planner reads it, into JSON: name, kind, hosts, perHost, domainSize, and the
`resource` of which each worker takes `units`. The rest comes from files/devices.yaml.
*/}}
{{- define "orchestrator.devices" -}}
{{- $text := required "devices is required, like 8xH200, tpu7x-8 or 4xcpu." .Values.devices -}}
{{- $prefix := regexFind "^([0-9]+x)*" $text -}}
{{- $numbers := regexFindAll "[0-9]+" $prefix -1 -}}
{{- $pool := dict "name" (trimPrefix $prefix $text) "count" (last $numbers | default 1 | int) -}}
{{- if eq (len $numbers) 2 }}{{ $_ := set $pool "hosts" (first $numbers | int) }}{{ end -}}
{{- $table := .Files.Get "files/devices.yaml" | fromYaml -}}
{{- $context := dict "Values" .Values "table" $table "pool" $pool -}}
{{- if has (lower $text) (list "kubernetes" "ray") -}}
  {{- fail "devices must name what to ask for. To take what is free, use `orchestrator plan --devices kubernetes --helm-values FILE`." -}}
{{- else if eq (lower $pool.name) "cpu" -}}
  {{- $_ := set $pool "name" "cpu" -}}
  {{- $_ := merge $pool (dict "kind" "cpu" "resource" "cpu" "hosts" 1) -}}
  {{- $_ := merge $pool (dict "perHost" $pool.count "units" $pool.count) -}}
{{- else if hasKey $table.tpus (regexReplaceAll "-[0-9]+$" (lower $pool.name) "") -}}
  {{- include "orchestrator.readTpus" $context -}}
{{- else -}}
  {{- include "orchestrator.readGpus" $context -}}
{{- end -}}
{{- toJson $pool -}}
{{- end }}

{{- define "orchestrator.readGpus" -}}
{{- $pool := .pool -}}
{{- $figures := .Values.deviceFigures -}}
{{- $listing := get .table.gpus (upper $pool.name) -}}
{{- if $listing -}}
  {{- $_ := set $pool "name" (upper $pool.name) -}}
{{- else if and $figures.memoryMiB $figures.memoryGbS $figures.bf16Tflops $figures.linkGbS -}}
  {{- $listing = dict "perHost" $pool.count "products" (list $pool.name) -}}
  {{- $_ := set $pool "isPartition" (contains "-MIG-" $pool.name) -}}
{{- else -}}
  {{- $known := concat (keys .table.gpus | sortAlpha) (keys .table.tpus | sortAlpha) -}}
  {{- fail (printf "devices: %s is not one of %s or cpu. For another GPU, set memoryMiB, memoryGbS, bf16Tflops and linkGbS in deviceFigures." $pool.name (join ", " $known)) -}}
{{- end -}}
{{- $perHost := ternary $pool.count (min $pool.count $listing.perHost) (hasKey $pool "hosts") -}}
{{- if mod $pool.count $perHost -}}
  {{- fail (printf "devices: %d GPUs do not fill hosts of %d. Give hosts x devices, like 2x6x%s." $pool.count $perHost $pool.name) -}}
{{- end -}}
{{- $hosts := $pool.hosts | default (div $pool.count $perHost) -}}
{{- $reach := min ($listing.reach | default $perHost) (mul $hosts $perHost) -}}
{{- $resource := .Values.workers.deviceResource | default $listing.resource | default "nvidia.com/gpu" -}}
{{- $_ := merge $pool (dict "kind" "gpu" "hosts" $hosts "perHost" $perHost "units" $perHost) -}}
{{- $_ := merge $pool (dict "resource" $resource "domainSize" ($figures.domainSize | default $reach)) -}}
{{- $_ := merge $pool $listing (dict "productLabel" (print $resource ".product")) -}}
{{- end }}

{{- define "orchestrator.readTpus" -}}
{{- $pool := .pool -}}
{{- $name := regexReplaceAll "-[0-9]+$" (lower $pool.name) "" -}}
{{- $listing := get .table.tpus $name -}}
{{- $unusual := printf "devices: %s is not made of usual %s slices. Use a size that is a power of two, or set workers.tpuTopology." .Values.devices $name -}}
{{- $perChip := int $listing.devicesPerChip -}}
{{- $total := mul ($pool.hosts | default 1) $pool.count -}}
{{- $size := .Values.deviceFigures.domainSize | default $total | int -}}
{{- $perHost := and $pool.hosts $pool.count -}}
{{- with regexFind "-[0-9]+$" $pool.name | trimPrefix "-" -}}
  {{- $named := div (mul (int .) $perChip) $listing.namedPerChip -}}
  {{- if or (not $named) (mod (int .) $listing.namedPerChip) }}{{ fail $unusual }}{{ end -}}
  {{- if and $.Values.deviceFigures.domainSize (ne (int $named) $size) -}}
    {{- fail (printf "deviceFigures.domainSize contradicts the slice %s. Leave it out." $pool.name) -}}
  {{- end -}}
  {{- $size = int $named -}}
  {{- $total = mul $total $size -}}
  {{- $perHost = 0 -}}
{{- end -}}
{{- /* A slice that outgrows one host has four chips on each. */ -}}
{{- $perHost = $perHost | default (ternary $size (mul 4 $perChip) (le $size (int $listing.perHost))) -}}
{{- $chips := div $size $perChip -}}
{{- $topology := .Values.workers.tpuTopology | default (get $listing.topologies (toString $chips)) -}}
{{- if or (not $topology) (not $chips) (mod $perHost $perChip) (mod $size $perHost) (mod $total $size) -}}
  {{- fail $unusual -}}
{{- end -}}
{{- $inTopology := 1 -}}
{{- range splitList "x" $topology }}{{ $inTopology = mul $inTopology (int .) }}{{ end -}}
{{- if ne (int $inTopology) (int $chips) -}}
  {{- fail (printf "workers.tpuTopology %s has %d chips, but a slice of %s has %d." $topology $inTopology .Values.devices $chips) -}}
{{- end -}}
{{- $_ := mergeOverwrite $pool (dict "name" $name "hosts" (div $total $perHost) "perHost" $perHost) -}}
{{- $_ := merge $pool (dict "kind" "tpu" "resource" "google.com/tpu" "units" (div $perHost $perChip)) -}}
{{- $_ := merge $pool (dict "domainSize" $size "topology" $topology "accelerator" $listing.accelerator) -}}
{{- end }}

{{- define "orchestrator.deviceMemoryMiB" -}}
{{ .Values.deviceFigures.memoryMiB | default 2048 | int }}
{{- end }}
