route:
  receiver: on-call
  group_by: [alertname, run, run_id, host]
  group_wait: 10s
  repeat_interval: 12h

receivers:
  - name: on-call
    # Put your own URL here, or any other kind of receiver. Until then alerts reach nobody.
    webhook_configs:
      - url: https://pager.invalid/gradaudit

# A stall is an error too, and one page is enough.
inhibit_rules:
  - source_matchers: [alertname="GradauditRunStalled"]
    target_matchers: [alertname="GradauditNewError", kind="rank_stall"]
    equal: [run, run_id]
