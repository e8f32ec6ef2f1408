# For work pools: prefect deploy --all --prefect-file flows/prefect.yaml
# Workers need featurelab installed. `featurelab serve` serves those that no pool has, and
# pauses them when it stops, which `paused: false` undoes.
# None has a concurrency_limit, since a restart of the server would then cancel its run.
name: featurelab

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

deployments:
  - name: criteo
    description: Crosses for Criteo's display advertising log.
    entrypoint: featurelab_flows.crosses.crosses
    parameters: {preset: criteo}
    work_pool: {name: featurelab}
    paused: false
    schedules:
      - cron: "0 3 * * *"
        timezone: UTC

  - name: avazu
    description: Crosses for Avazu's mobile advertising log.
    entrypoint: featurelab_flows.crosses.crosses
    parameters: {preset: avazu}
    work_pool: {name: featurelab}
    paused: false

  - name: demo
    description: Every stage, on a generated click log with planted crosses.
    entrypoint: featurelab_flows.crosses.crosses
    parameters: {preset: demo}
    work_pool: {name: featurelab}
    paused: false

  - name: partitions
    description: Applies a pinned spec to new and changed partitions.
    entrypoint: featurelab_flows.apply.apply
    work_pool: {name: featurelab}
    paused: false

  - name: history
    description: Brings a registered spec's history up to date.
    entrypoint: featurelab_flows.refresh.refresh
    work_pool: {name: featurelab}
    paused: false
