# promtool test rules deploy/prometheus/rules_test.yml
rule_files:
  - rules.yml
evaluation_interval: 1m

tests:
  - name: an error that is there at the run's first scrape fires, and then resolves
    interval: 1m
    input_series:
      - series: gradaudit_run_info{run="tv", run_id="a", state="running"}
        values: _x5 1x40
      - series: gradaudit_incidents_total{run="tv", kind="nonfinite", severity="error"}
        values: _x5 1x24 2x15
      - series: gradaudit_incidents_total{run="tv", kind="gradient_spike", severity="warning"}
        values: _x5 3x40
      - series: gradaudit_incidents_total{run="tv", kind="rank_stall", severity="error"}
        values: _x5 0x40
    alert_rule_test:
      - eval_time: 5m
        alertname: GradauditNewError
        exp_alerts: &first-run
          - exp_labels: {run: tv, run_id: a, kind: nonfinite, severity: critical}
            exp_annotations:
              summary: Run tv has a new nonfinite error.
              command: gradaudit incidents --name 'tv'
              url: ""
      - {eval_time: 25m, alertname: GradauditNewError, exp_alerts: []}
      - {eval_time: 31m, alertname: GradauditNewError, exp_alerts: *first-run}

  - name: a fault with no symptom fires while its run trains, and a sampler's hint does not
    interval: 1m
    input_series:
      - series: gradaudit_run_info{run="tv", run_id="a", state="running"}
        values: 1x10 stale
      - series: gradaudit_incidents_total{run="tv", kind="stale_gradient", severity="warning"}
        values: 1x20
      - series: gradaudit_incidents_total{run="tv", kind="duplicate_data", severity="info"}
        values: 1x20
      - series: gradaudit_incidents_total{run="tv", kind="not_learning", severity="warning"}
        values: 1x20
    alert_rule_test:
      - eval_time: 5m
        alertname: GradauditRunTrainsBadly
        exp_alerts:
          - exp_labels: {run: tv, run_id: a, kind: not_learning, severity: warning}
            exp_annotations:
              summary: Run tv trains on with a not_learning fault.
              command: gradaudit incidents --name 'tv'
              url: ""
          - exp_labels: {run: tv, run_id: a, kind: stale_gradient, severity: warning}
            exp_annotations:
              summary: Run tv trains on with a stale_gradient fault.
              command: gradaudit incidents --name 'tv'
              url: ""
      - {eval_time: 15m, alertname: GradauditRunTrainsBadly, exp_alerts: []}

  - name: alerts link to their incident's page, and end when it is acknowledged
    interval: 1m
    input_series:
      - {series: 'gradaudit_run_info{run="tv", run_id="a", state="running"}', values: 1x20}
      - {series: 'gradaudit_step{run="tv"}', values: 0+5x20}
      - {series: 'gradaudit_weights_poisoned{run="tv"}', values: 1x20}
      - {series: 'gradaudit_stalls{run="tv"}', values: 1x20}
      - series: gradaudit_incidents_total{run="tv", kind="nonfinite", severity="error"}
        values: 1x20
      - series: gradaudit_incidents_total{run="tv", kind="stale_gradient", severity="warning"}
        values: 1x20
      - series: gradaudit_incident_page{run="tv", topic="error", kind="nonfinite", url="https://ui/incidents/1"}
        values: 1x5 stale
      - series: gradaudit_acknowledged{run="tv", topic="error", kind="nonfinite"}
        values: _x6 1x14
      - series: gradaudit_incident_page{run="tv", topic="poisoned", kind="nonfinite", url="https://ui/incidents/2"}
        values: 1x5 stale
      - series: gradaudit_acknowledged{run="tv", topic="poisoned", kind="nonfinite"}
        values: _x6 1x14
      - series: gradaudit_incident_page{run="tv", topic="warning", kind="stale_gradient", url="https://ui/incidents/3"}
        values: 1x5 stale
      - series: gradaudit_acknowledged{run="tv", topic="warning", kind="stale_gradient"}
        values: _x6 1x14
      - series: gradaudit_incident_page{run="tv", topic="stall", kind="rank_stall", url="https://ui/incidents/4"}
        values: 1x5 stale
      - series: gradaudit_acknowledged{run="tv", topic="stall", kind="rank_stall"}
        values: _x6 1x14
    alert_rule_test:
      - eval_time: 5m
        alertname: GradauditNewError
        exp_alerts:
          - exp_labels: {run: tv, run_id: a, kind: nonfinite, severity: critical}
            exp_annotations:
              summary: Run tv has a new nonfinite error.
              command: gradaudit incidents --name 'tv'
              url: https://ui/incidents/1
      - {eval_time: 7m, alertname: GradauditNewError, exp_alerts: []}
      - eval_time: 5m
        alertname: GradauditPoisonedRunTrains
        exp_alerts:
          - exp_labels: {run: tv, run_id: a, severity: critical}
            exp_annotations:
              summary: Run tv goes on training with NaN or Inf in its weights.
              command: gradaudit incidents --name 'tv'
              url: https://ui/incidents/2
      - {eval_time: 7m, alertname: GradauditPoisonedRunTrains, exp_alerts: []}
      - eval_time: 5m
        alertname: GradauditRunTrainsBadly
        exp_alerts:
          - exp_labels: {run: tv, run_id: a, kind: stale_gradient, severity: warning}
            exp_annotations:
              summary: Run tv trains on with a stale_gradient fault.
              command: gradaudit incidents --name 'tv'
              url: https://ui/incidents/3
      - {eval_time: 7m, alertname: GradauditRunTrainsBadly, exp_alerts: []}
      - eval_time: 5m
        alertname: GradauditRunStalled
        exp_alerts:
          - exp_labels: {run: tv, run_id: a, severity: critical}
            exp_annotations:
              summary: The ranks of run tv wait for one that does not come.
              command: gradaudit incidents --name 'tv'
              url: https://ui/incidents/4
      - {eval_time: 7m, alertname: GradauditRunStalled, exp_alerts: []}

  - name: a layer that heads for its limit fires while the run is running
    interval: 1m
    input_series:
      - series: gradaudit_run_info{run="tv", run_id="a", state="running"}
        values: 1x10 stale
      - series: gradaudit_layer_steps_to_limit{run="tv", module="blocks.2.down", dtype="float16"}
        values: _x4 900x20
    alert_rule_test:
      - {eval_time: 2m, alertname: GradauditLayerNearLimit, exp_alerts: []}
      - eval_time: 6m
        alertname: GradauditLayerNearLimit
        exp_alerts:
          - exp_labels: {run: tv, run_id: a, severity: warning}
            exp_annotations:
              summary: A layer of run tv will overflow in about 900 steps.
              command: gradaudit runs
      - {eval_time: 15m, alertname: GradauditLayerNearLimit, exp_alerts: []}

  - name: a later run of the same name fires again, and a restarted auditor does not
    interval: 1m
    input_series:
      - series: gradaudit_run_info{run="tv", run_id="a", state="running"}
        values: 1x20 stale _x20 1x10 stale
      - series: gradaudit_run_info{run="tv", run_id="b", state="running"}
        values: _x60 1x5
      - series: gradaudit_incidents_total{run="tv", kind="nonfinite", severity="error"}
        values: 1x20 stale _x20 1x25
    alert_rule_test:
      - {eval_time: 44m, alertname: GradauditNewError, exp_alerts: []}
      - eval_time: 61m
        alertname: GradauditNewError
        exp_alerts:
          - exp_labels: {run: tv, run_id: b, kind: nonfinite, severity: critical}
            exp_annotations:
              summary: Run tv has a new nonfinite error.
              command: gradaudit incidents --name 'tv'
              url: ""

  - name: the same fault after a restart does not fire again, and another fault does
    interval: 1m
    input_series:
      - series: gradaudit_run_info{run="tv", run_id="a", state="running"}
        values: 1x60
      - series: gradaudit_incidents_total{run="tv", kind="nonfinite", severity="error"}
        values: 1x29 2x19 3x10
      - series: gradaudit_repeated_errors{run="tv", kind="nonfinite"}
        values: 0x29 1x19 2 1x9
    alert_rule_test:
      - {eval_time: 1m, alertname: GradauditNewError, exp_alerts: *first-run}
      - {eval_time: 31m, alertname: GradauditNewError, exp_alerts: []}
      - {eval_time: 50m, alertname: GradauditNewError, exp_alerts: []}
      - {eval_time: 51m, alertname: GradauditNewError, exp_alerts: *first-run}

  - name: only a poisoned run that is running and makes steps trains on
    interval: 1m
    input_series:
      - {series: 'gradaudit_weights_poisoned{run="wasted"}', values: 0 1x29 0}
      - {series: 'gradaudit_run_info{run="wasted", run_id="a", state="running"}', values: 1x31}
      - {series: 'gradaudit_step{run="wasted"}', values: 0+5x31}
      - {series: 'gradaudit_weights_poisoned{run="ended"}', values: 0 1x30}
      - {series: 'gradaudit_run_info{run="ended", state="failed"}', values: 1x31}
      - {series: 'gradaudit_step{run="ended"}', values: 0 5x30}
      - {series: 'gradaudit_weights_poisoned{run="idle"}', values: 1x31}
      - {series: 'gradaudit_run_info{run="idle", state="running"}', values: 1x31}
      - {series: 'gradaudit_step{run="idle"}', values: 7x31}
      - {series: 'gradaudit_weights_poisoned{run="skipping"}', values: 0x31}
      - {series: 'gradaudit_run_info{run="skipping", state="running"}', values: 1x31}
      - {series: 'gradaudit_step{run="skipping"}', values: 0+5x31}
    alert_rule_test:
      - {eval_time: 2m, alertname: GradauditPoisonedRunTrains, exp_alerts: []}
      - eval_time: 3m
        alertname: GradauditPoisonedRunTrains
        exp_alerts: &wasted
          - exp_labels: {run: wasted, run_id: a, severity: critical}
            exp_annotations:
              summary: Run wasted goes on training with NaN or Inf in its weights.
              command: gradaudit incidents --name 'wasted'
              url: ""
      - {eval_time: 30m, alertname: GradauditPoisonedRunTrains, exp_alerts: *wasted}
      - {eval_time: 31m, alertname: GradauditPoisonedRunTrains, exp_alerts: []}

  - name: a stalled run, whose name is quoted and loses the suffix that tells twins apart
    interval: 1m
    input_series:
      - series: gradaudit_run_info{run="ana's#b", run_id="b", state="running"}
        values: 1x60
      - series: gradaudit_stalls{run="ana's#b"}
        values: 0 1x59 0
      - series: gradaudit_step{run="ana's#b"}
        values: 7x60
      - series: gradaudit_ranks{run="ana's#b", state="connected"}
        values: 8x60
    alert_rule_test:
      - eval_time: 1m
        alertname: GradauditRunStalled
        exp_alerts:
          - exp_labels: {run: "ana's#b", run_id: b, severity: critical}
            exp_annotations:
              summary: "The ranks of run ana's#b wait for one that does not come."
              command: gradaudit incidents --name 'ana'\''s'
              url: ""
      - {eval_time: 50m, alertname: GradauditRunNotAdvancing, exp_alerts: []}
      - {eval_time: 61m, alertname: GradauditRunStalled, exp_alerts: []}

  - name: only a run that is connected and makes no step is not advancing
    interval: 1m
    input_series:
      - {series: 'gradaudit_run_info{run="stuck", run_id="a", state="running"}', values: 1x40}
      - {series: 'gradaudit_run_info{run="ended", run_id="b", state="failed"}', values: 1x40}
      - {series: 'gradaudit_run_info{run="healthy", run_id="c", state="running"}', values: 1x40}
      - {series: 'gradaudit_step{run="stuck"}', values: 7x40}
      - {series: 'gradaudit_ranks{run="stuck", state="connected"}', values: 8x40}
      - {series: 'gradaudit_step{run="ended"}', values: 7x40}
      - {series: 'gradaudit_ranks{run="ended", state="connected"}', values: 0x40}
      - {series: 'gradaudit_step{run="healthy"}', values: 0+5x40}
      - {series: 'gradaudit_ranks{run="healthy", state="connected"}', values: 8x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: GradauditRunNotAdvancing, exp_alerts: []}
      - eval_time: 35m
        alertname: GradauditRunNotAdvancing
        exp_alerts: &stuck
          - exp_labels: {run: stuck, run_id: a, severity: warning}
            exp_annotations:
              summary: Run stuck is connected, and has made no step for half an hour.
              command: gradaudit runs --name 'stuck'

  - name: a second model that has yet to reach the first one's step is advancing
    interval: 1m
    input_series:
      - {series: 'gradaudit_run_info{run="second", run_id="a", state="running"}', values: 1x40}
      - {series: 'gradaudit_step{run="second"}', values: 900x40}
      - {series: 'gradaudit_rounds{run="second"}', values: 900+5x40}
      - {series: 'gradaudit_ranks{run="second", state="connected"}', values: 8x40}
    alert_rule_test:
      - {eval_time: 35m, alertname: GradauditRunNotAdvancing, exp_alerts: []}

  - name: runs of one name on two auditors are two runs
    interval: 1m
    input_series:
      - series: gradaudit_run_info{instance="x", run="stuck", run_id="a", state="running"}
        values: 1x40
      - series: gradaudit_run_info{instance="y", run="stuck", run_id="b", state="running"}
        values: 1x40
      - {series: 'gradaudit_step{instance="x", run="stuck"}', values: 7x40}
      - {series: 'gradaudit_step{instance="y", run="stuck"}', values: 0+5x40}
      - {series: 'gradaudit_ranks{instance="x", run="stuck", state="connected"}', values: 8x40}
      - {series: 'gradaudit_ranks{instance="y", run="stuck", state="connected"}', values: 8x40}
      - {series: 'gradaudit_weights_poisoned{instance="x", run="stuck"}', values: 1x40}
      - {series: 'gradaudit_weights_poisoned{instance="y", run="stuck"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 35m, alertname: GradauditRunNotAdvancing, exp_alerts: *stuck}
      - {eval_time: 35m, alertname: GradauditPoisonedRunTrains, exp_alerts: []}

  - name: an error fires while the run's old and new state overlap
    interval: 1m
    input_series:
      - {series: 'gradaudit_run_info{run="tv", run_id="a", state="running"}', values: 1x5}
      - {series: 'gradaudit_run_info{run="tv", run_id="a", state="failed"}', values: _x6 1x5}
      - series: gradaudit_incidents_total{run="tv", kind="nonfinite", severity="error"}
        values: 0x5 1x5
    alert_rule_test:
      - {eval_time: 7m, alertname: GradauditNewError, exp_alerts: *first-run}

  - name: a job that is requeued after seven hours fires only for a new error
    interval: 1m
    input_series:
      - series: gradaudit_run_info{run="tv", run_id="a", state="running"}
        values: 1x20 stale _x420 1x20
      - series: gradaudit_incidents_total{run="tv", kind="nonfinite", severity="error"}
        values: 1x20 stale _x420 1x7 2x12
      - series: gradaudit_old_incidents{run="tv", kind="nonfinite", severity="error", repeat="false"}
        values: _x442 1x20
    alert_rule_test:
      - {eval_time: 445m, alertname: GradauditNewError, exp_alerts: []}
      - {eval_time: 451m, alertname: GradauditNewError, exp_alerts: *first-run}

  - name: a host is suspect at its second fault, however many auditors say so
    interval: 1m
    input_series:
      - {series: 'gradaudit_host_faults{host="node-17", instance="a"}', values: 1 2}
      - {series: 'gradaudit_host_faults{host="node-17", instance="b"}', values: 1 2}
    alert_rule_test:
      - {eval_time: 0m, alertname: GradauditSuspectHost, exp_alerts: []}
      - eval_time: 1m
        alertname: GradauditSuspectHost
        exp_alerts:
          - exp_labels: {host: node-17, severity: warning}
            exp_annotations:
              summary: Host node-17 made 2 faults that a replay did not reproduce.
              command: gradaudit hosts

  - name: an auditor that is down, and one that is not even a target
    interval: 1m
    input_series:
      - {series: 'up{job="gradaudit", instance="auditor:9470"}', values: 1 0x4 stale}
    alert_rule_test:
      - {eval_time: 2m, alertname: GradauditAuditorDown, exp_alerts: []}
      - eval_time: 3m
        alertname: GradauditAuditorDown
        exp_alerts:
          - exp_labels: {job: gradaudit, instance: "auditor:9470", severity: critical}
            exp_annotations:
              summary: auditor:9470 cannot be scraped. Training goes on, and findings wait in each node's spool.
              command: gradaudit runs
      - eval_time: 10m
        alertname: GradauditAuditorDown
        exp_alerts:
          - exp_labels: {job: gradaudit, severity: critical}
            exp_annotations:
              summary: The auditor cannot be scraped. Training goes on, and findings wait in each node's spool.
              command: gradaudit runs

  - name: one of three auditors that stops being a target is missed, and a replaced pod is not
    interval: 1m
    input_series:
      - {series: 'up{job="gradaudit", instance="a"}', values: 1x40}
      - {series: 'up{job="gradaudit", instance="b"}', values: 1x40}
      - {series: 'up{job="gradaudit", instance="c"}', values: 1x5 stale}
      - {series: 'up{job="gradaudit", instance="d"}', values: _x8 1x12 stale}
    alert_rule_test:
      - {eval_time: 12m, alertname: GradauditAuditorMissing, exp_alerts: []}
      - eval_time: 30m
        alertname: GradauditAuditorMissing
        exp_alerts: &one-missing
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: >-
                Auditors that are gone from the targets: 1. Their runs train on unwatched, and
                findings wait in each node's spool.
              command: gradaudit runs

  - name: a pod that was never scheduled is missed, until the set is scaled down
    interval: 1m
    input_series:
      - {series: 'up{job="gradaudit", instance="a"}', values: 1x20}
      - {series: 'kube_statefulset_replicas{statefulset="gradaudit"}', values: 2x10 1x10}
    alert_rule_test:
      - {eval_time: 6m, alertname: GradauditAuditorMissing, exp_alerts: *one-missing}
      - {eval_time: 12m, alertname: GradauditAuditorMissing, exp_alerts: []}

  - name: a lost database, and reports that are dropped or refused
    interval: 1m
    input_series:
      - {series: 'gradaudit_store_up{instance="auditor:9470"}', values: 1 0x5}
      - {series: 'gradaudit_reports_dropped_total{reason="progress"}', values: 0 0 40x30}
      - {series: 'gradaudit_reports_dropped_total{reason="spool_full"}', values: 0x32}
      - {series: 'gradaudit_reports_refused_total{reason="token"}', values: 0 0 1x30}
    alert_rule_test:
      - eval_time: 3m
        alertname: GradauditStoreDown
        exp_alerts:
          - exp_labels: {instance: "auditor:9470", severity: critical}
            exp_annotations:
              summary: auditor:9470 cannot write to its database, so it takes no findings.
              command: gradaudit runs
      - eval_time: 2m
        alertname: GradauditReportsDropped
        exp_alerts:
          - exp_labels: {reason: progress, severity: warning}
            exp_annotations:
              summary: Agents dropped reports (progress). Each run's `dropped` says how many.
              command: gradaudit runs --json
      - eval_time: 2m
        alertname: GradauditReportsRefused
        exp_alerts:
          - exp_labels: {reason: token, severity: warning}
            exp_annotations:
              summary: An auditor refused reports (token), so a run may be unaudited.
              command: gradaudit runs
      - {eval_time: 25m, alertname: GradauditReportsDropped, exp_alerts: []}
