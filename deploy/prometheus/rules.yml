groups:
  - name: gradaudit-runs
    rules:
      # Gives each run's series their id: two auditors may each have a run of one name. After
      # Prometheus restarts, a run's old and new `state` overlap for five minutes.
      - record: instance_run:gradaudit_run_info:latest
        expr: |
          topk by (job, instance, run) (
            1, max by (job, instance, run, run_id) (timestamp(gradaudit_run_info))
          ) * 0 + 1

      # For the dashboard's annotations.
      - record: run:gradaudit_incidents:max
        expr: |
          max by (run, run_id, kind, severity) (
            (gradaudit_incidents_total{severity!="info"} > 0)
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )

      - record: run_repeat:gradaudit_old_incidents:max
        expr: |
          max by (run, run_id, kind, severity, repeat) (
            gradaudit_old_incidents
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )

      # With the run's id, a job that reuses a name does not inherit the earlier job's count.
      # A fault that comes back after a restart is not counted again.
      - record: run:gradaudit_errors:max
        expr: |
          max by (run, run_id, kind) (
            (
              gradaudit_incidents_total{severity="error"}
                - ignoring (severity) group_left () gradaudit_repeated_errors
              or gradaudit_incidents_total{severity="error"}
            )
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )

      # `gradaudit acknowledge` ends an alert through this one.
      - record: run_topic:gradaudit_acknowledged:max
        expr: |
          max by (run, run_id, topic, kind) (
            gradaudit_acknowledged
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )

      # Each alert's `url` comes from here, and is empty unless the auditor has a --ui-url.
      - record: run_topic:gradaudit_incident_page:max
        expr: |
          max by (run, run_id, topic, kind, url) (
            gradaudit_incident_page
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )

      # increase() would miss a run whose first error comes before its first scrape. For a job
      # that was away for longer than this looks back, the auditor says which errors are old.
      - alert: GradauditNewError
        expr: |
          run:gradaudit_errors:max - (
            max_over_time(run:gradaudit_errors:max[6h] offset 15m)
            or max by (run, run_id, kind) (
              run_repeat:gradaudit_old_incidents:max{severity="error", repeat="false"}
            )
            or 0 * run:gradaudit_errors:max
          ) > 0
          unless on (run_id, kind) run_topic:gradaudit_acknowledged:max{topic="error"}
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has a new {{ $labels.kind }} error."
          command: &list-incidents >-
            gradaudit incidents --name
            '{{ $labels.run | reReplaceAll "#[^#]*$" "" | reReplaceAll "'" "'\\''" }}'
          url: >-
            {{ with printf "run_topic:gradaudit_incident_page:max{topic='error',run_id=%q,kind=%q}"
            $labels.run_id $labels.kind | query }}{{ . | first | label "url" }}{{ end }}

      - alert: GradauditPoisonedRunTrains
        expr: |
          max by (run, run_id) (
            (
              gradaudit_weights_poisoned > 0
                and on (job, instance, run) gradaudit_run_info{state="running"}
                and on (job, instance, run)
                  (changes(gradaudit_step[10m]) > 0 or changes(gradaudit_rounds[10m]) > 0)
            )
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )
          unless on (run_id) run_topic:gradaudit_acknowledged:max{topic="poisoned"}
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} goes on training with NaN or Inf in its weights."
          command: *list-incidents
          url: >-
            {{ with printf "run_topic:gradaudit_incident_page:max{topic='poisoned',run_id=%q}"
            $labels.run_id | query }}{{ . | first | label "url" }}{{ end }}

      - alert: GradauditRunTrainsBadly
        expr: |
          max by (run, run_id, kind) (
            (
              gradaudit_incidents_total{
                kind=~"stuck_parameter|stale_gradient|duplicate_data|not_learning|loss_mistake|wrong_gradient|untied_parameter",
                severity="warning"
              } > 0
                and on (job, instance, run) gradaudit_run_info{state="running"}
            )
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )
          unless on (run_id, kind) run_topic:gradaudit_acknowledged:max{topic="warning"}
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} trains on with a {{ $labels.kind }} fault."
          command: *list-incidents
          url: >-
            {{ with printf "run_topic:gradaudit_incident_page:max{topic='warning',run_id=%q,kind=%q}"
            $labels.run_id $labels.kind | query }}{{ . | first | label "url" }}{{ end }}

      - alert: GradauditLayerNearLimit
        expr: |
          min by (run, run_id) (
            (
              gradaudit_layer_steps_to_limit
                and on (job, instance, run) gradaudit_run_info{state="running"}
            )
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )
        labels:
          severity: warning
        annotations:
          summary: "A layer of run {{ $labels.run }} will overflow in about {{ $value }} steps."
          command: gradaudit runs

      - alert: GradauditRunStalled
        expr: |
          max by (run, run_id) (
            (gradaudit_stalls > 0)
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )
          unless on (run_id) run_topic:gradaudit_acknowledged:max{topic="stall"}
        labels:
          severity: critical
        annotations:
          summary: "The ranks of run {{ $labels.run }} wait for one that does not come."
          command: *list-incidents
          url: >-
            {{ with printf "run_topic:gradaudit_incident_page:max{topic='stall',run_id=%q}"
            $labels.run_id | query }}{{ . | first | label "url" }}{{ end }}

      # For what is no incident: all ranks are stuck alike, so none waits for another.
      # The step stands still while a script's second model catches up, and the rounds do not.
      - alert: GradauditRunNotAdvancing
        expr: |
          max by (run, run_id) (
            (
              changes(gradaudit_step[10m]) == 0
                and on (job, instance, run) gradaudit_ranks{state="connected"} > 0
                unless on (job, instance, run) changes(gradaudit_rounds[10m]) > 0
                unless on (job, instance, run) gradaudit_stalls > 0
            )
              * on (job, instance, run) group_left (run_id) instance_run:gradaudit_run_info:latest
          )
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} is connected, and has made no step for half an hour."
          command: >-
            gradaudit runs --name
            '{{ $labels.run | reReplaceAll "#[^#]*$" "" | reReplaceAll "'" "'\\''" }}'

      - alert: GradauditSuspectHost
        expr: max by (host) (gradaudit_host_faults) >= 2
        labels:
          severity: warning
        annotations:
          summary: "Host {{ $labels.host }} made {{ $value }} faults that a replay did not reproduce."
          command: gradaudit hosts

  - name: gradaudit-auditor
    rules:
      - alert: GradauditAuditorDown
        expr: up{job="gradaudit"} == 0 or absent(up{job="gradaudit"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ or $labels.instance "The auditor" }} cannot be scraped. Training goes on, and
            findings wait in each node's spool.
          command: gradaudit runs

      - record: job:gradaudit_targets:count
        expr: count by (job) (up{job="gradaudit"})

      # A pod that is deleted or pending is no target, so `up` says nothing of it. Where
      # kube-state-metrics does not say how many there should be, the past day does.
      - alert: GradauditAuditorMissing
        expr: |
          (
            sum(max by (namespace) (kube_statefulset_replicas{statefulset="gradaudit"}))
            or max(max_over_time(job:gradaudit_targets:count[1d]))
          ) - max(job:gradaudit_targets:count) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            Auditors that are gone from the targets: {{ $value }}. Their runs train on unwatched,
            and findings wait in each node's spool.
          command: gradaudit runs

      - alert: GradauditStoreDown
        expr: gradaudit_store_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot write to its database, so it takes no findings."
          command: gradaudit runs

      - alert: GradauditReportsDropped
        expr: sum by (reason) (increase(gradaudit_reports_dropped_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Agents dropped reports ({{ $labels.reason }}). Each run's `dropped` says how many."
          command: gradaudit runs --json

      - alert: GradauditReportsRefused
        expr: sum by (reason) (increase(gradaudit_reports_refused_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "An auditor refused reports ({{ $labels.reason }}), so a run may be unaudited."
          command: gradaudit runs
