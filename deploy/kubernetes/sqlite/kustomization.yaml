apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gradaudit
resources:
  - auditor.yaml
images:
  - name: gradaudit
    newName: registry.example.com/gradaudit # where you pushed deploy/Dockerfile's image
    newTag: 0.1.0
