{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "orchestrator.metadata" (dict "root" $ "annotations" .annotations) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - {hosts: [{{ toJson .host }}], secretName: {{ toJson .tlsSecretName }}}
  {{- end }}
  rules:
    - host: {{ toJson .host }}
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service:
                name: {{ include "orchestrator.serviceName" $ }}
                port: {name: serve}
{{- end }}
{{- end }}
