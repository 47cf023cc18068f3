# Prometheus alerting rules for Amends. docs/runbook.md has a section for each.
# They take the job to be named "amends". Choose thresholds that suit your traffic.
groups:
  - name: amends
    rules:
      - alert: AmendsStuck
        # Every node reports the whole log's count, so take the largest and not the sum.
        expr: max by (job) (amends_transactions_stuck) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $value }} transactions are stuck"

      - alert: AmendsOldTransaction
        expr: max by (job) (amends_oldest_unfinished_age_seconds) > 2 * 3600
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "A transaction has been unfinished for {{ $value | humanizeDuration }}"

      - alert: AmendsNodeDown
        expr: up{job="amends"} == 0 or absent(up{job="amends"})
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "The coordinator {{ $labels.instance }} does not answer"

      - alert: AmendsLogUnavailable
        expr: amends_node_healthy == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot use its database"

      - alert: AmendsSlowSaves
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (rate(amends_save_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "Saves on {{ $labels.instance }} take {{ $value | humanizeDuration }}"

      - alert: AmendsParticipantUnreachable
        expr: min by (amends_participant) (amends_participant_reachable) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.amends_participant }} cannot be reached"

      - alert: AmendsParticipantPaused
        expr: max by (amends_participant) (amends_participant_paused) == 1
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.amends_participant }} is still paused"

      - alert: AmendsCommandErrors
        expr: |
          sum by (amends_participant, amends_action, amends_phase) (rate(amends_commands_total{amends_outcome=~"error|conflict"}[5m]))
            / sum by (amends_participant, amends_action, amends_phase) (rate(amends_commands_total[5m])) > 0.05
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.amends_phase }} {{ $labels.amends_participant }}.{{ $labels.amends_action }} fail"

      - alert: AmendsAborts
        # A refusal is a business outcome, and somebody chose a requested abort.
        expr: |
          sum by (amends_plan_name) (rate(amends_transactions_aborted_total{amends_failure_kind=~"deadline|retries_spent|too_large"}[10m]))
            / sum by (amends_plan_name) (rate(amends_transactions_finished_total[10m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.amends_plan_name }} abort from faults"

      - alert: AmendsOverloaded
        expr: rate(amends_overloads_total[5m]) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} is turning calls down"

      - alert: AmendsWebhookFailing
        expr: increase(amends_alerts_total{amends_outcome="failed"}[5m]) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The alert webhook does not take messages"
