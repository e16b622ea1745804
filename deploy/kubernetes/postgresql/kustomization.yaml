# Three auditors over a PostgreSQL that you provide, whose URL is in the Secret gradaudit-db.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gradaudit
resources:
  - ../sqlite
  - disruption-budget.yaml
replicas:
  - {name: gradaudit, count: 3}
patches:
  - target: {kind: StatefulSet, name: gradaudit}
    patch: |
      - {op: remove, path: /spec/volumeClaimTemplates}
      - {op: test, path: /spec/template/spec/containers/0/volumeMounts/0/name, value: data}
      - {op: remove, path: /spec/template/spec/containers/0/volumeMounts/0}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: GRADAUDIT_DB
          valueFrom:
            secretKeyRef: {name: gradaudit-db, key: url}
