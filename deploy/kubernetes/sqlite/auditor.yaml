apiVersion: v1
kind: Service
metadata:
  name: gradaudit
  labels: {app.kubernetes.io/name: gradaudit}
spec:
  # All ranks of a run must reach one auditor, so they name its pod and nothing balances them.
  clusterIP: None
  selector: {app.kubernetes.io/name: gradaudit}
  ports:
    - {name: grpc, port: 7070}
    - {name: metrics, port: 9470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gradaudit
  labels: {app.kubernetes.io/name: gradaudit}
spec:
  serviceName: gradaudit
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: gradaudit}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gradaudit}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: auditor
          image: gradaudit
          env:
            - {name: GRADAUDIT_TLS_CERT, value: /run/secrets/gradaudit/tls.crt}
            - {name: GRADAUDIT_TLS_KEY, value: /run/secrets/gradaudit/tls.key}
            - {name: GRADAUDIT_TOKEN_FILE, value: /run/secrets/gradaudit/report-token}
            - {name: GRADAUDIT_READ_TOKEN_FILE, value: /run/secrets/gradaudit/read-token}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: metrics, containerPort: 9470}
          # The kubelet's gRPC probe speaks no TLS. The port opens once the store is migrated.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            tcpSocket: {port: grpc}
          livenessProbe:
            tcpSocket: {port: grpc}
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /run/secrets/gradaudit, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret: {secretName: gradaudit, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
