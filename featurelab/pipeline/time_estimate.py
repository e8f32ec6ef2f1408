"""Estimate the training time of the neural networks on a large dataset."""

import logging

from featurelab.catalog import LEARNERS, NETWORKS
from featurelab.models.networks.trainer import MAX_BATCH_SIZE
from featurelab.models.training import create_learner
from featurelab.pipeline.arms import Arm
from featurelab.pipeline.context import Run
from featurelab.pipeline.tune import create_initial_trial_jobs

EPOCH_RANGE = (1.5, 3)  # typical range of a fit's epoch count


def log_time_estimate(run: Run, baseline: Arm) -> None:
    """Log the estimated training time of the networks on `baseline`, if tuning uses a sample.

    The throughput is measured on the first tuning trials, which the run needs anyway.
    """
    dataset, network_names = (
        baseline.data,
        [model_name for model_name in run.settings.models if model_name in NETWORKS],
    )
    if not (network_names and dataset.tuning_row_count):
        return
    trial_jobs = create_initial_trial_jobs(
        run, baseline, create_learner(network_names[0]).tuner_name
    )
    step_count = sum(fit.step_count for fit in run.execute_jobs("tune", trial_jobs))
    epoch_seconds = (
        sum(job.duration_seconds for job in trial_jobs)
        / (step_count * MAX_BATCH_SIZE)
        * dataset.row_counts["train"]
    )
    relative_cost = sum(
        LEARNERS[model_name].cost * (3 if LEARNERS[model_name].runs_control else 2)
        for model_name in network_names
    )
    minutes_per_epoch = (
        epoch_seconds
        * relative_cost
        * (run.settings.seeds or 1)
        / (run.pool.worker_count if run.pool else 1)
        / 60
    )
    min_minutes, max_minutes = (int(epoch_count * minutes_per_epoch) for epoch_count in EPOCH_RANGE)
    logging.getLogger(__name__).info(
        f"Estimated time to train the networks on all rows: {min_minutes} to {max_minutes + 1} "
        "minutes" + (", divided among the Dask workers." if run.settings.dask else ".")
    )
