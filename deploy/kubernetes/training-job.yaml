# Two nodes of eight GPUs. The image holds your script, torch and gradaudit.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # `--on-nonfinite stop` ended the job, and a retry would meet the same fault.
      - action: FailJob
        onExitCodes: {containerName: train, operator: In, values: [86]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # The pod failed because a peer was preempted: see its command.
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
  template:
    spec:
      restartPolicy: Never
      subdomain: train
      terminationGracePeriodSeconds: 60
      containers:
        - name: train
          image: registry.example.com/train:1
          # Only the preempted pod is a DisruptionTarget. Its peers fail too, and would use up the
          # backoffLimit. So it leaves a mark on the shared volume, and they exit with 75.
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, 'mkdir -p "$GRADAUDIT_DIR"; date +%s%N > "$GRADAUDIT_DIR/$JOB_UID.evicted"']
          command:
            - bash
            - -c
            - |
              mark="$GRADAUDIT_DIR/$JOB_UID.evicted"
              before=`cat "$mark" 2> /dev/null`
              gradaudit run "$@" &
              job=$!
              trap 'kill -TERM $job' TERM
              while wait $job; status=$?; kill -0 $job 2> /dev/null; do :; done
              if [[ $status != 0 && $status != 86 && `cat "$mark" 2> /dev/null` != "$before" ]]; then
                exit 75
              fi
              exit $status
            - train
          args:
            - --on-nonfinite=stop
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29500
            - train.py
          env:
            # With the PostgreSQL variant, list gradaudit-0, -1 and -2, separated by commas.
            - {name: GRADAUDIT_AUDITOR, value: "gradaudit-0.gradaudit.gradaudit.svc:7070"}
            - {name: GRADAUDIT_TLS_CA, value: /run/secrets/gradaudit/ca.crt}
            - {name: GRADAUDIT_TOKEN_FILE, value: /run/secrets/gradaudit/report-token}
            # The spool and capsules should outlive the pod.
            - {name: GRADAUDIT_DIR, value: /shared/.gradaudit}
            # Faults are counted against the machine, and not against the pod's name.
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # The run's name and id: pods that replace failed ones are a new attempt of it.
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: gradaudit, mountPath: /run/secrets/gradaudit, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: gradaudit
          secret: {secretName: gradaudit-job}
        - name: shared
          persistentVolumeClaim: {claimName: shared}
        - name: shm
          emptyDir: {medium: Memory}
