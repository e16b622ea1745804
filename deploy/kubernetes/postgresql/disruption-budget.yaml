apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gradaudit
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gradaudit}
