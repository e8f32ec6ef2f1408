"""Prefect automations that mark an unresponsive flow run as Crashed.

Without them, a run that is interrupted by a reboot or an eviction never reaches a terminal state,
and blocks its work queue.
"""

import datetime as dt
from dataclasses import dataclass
from typing import Any

EVENT_PREFIX = "prefect.flow-run."


@dataclass(frozen=True)
class CrashRule:
    """A rule that marks a run Crashed if no event follows one of `events` within `timeout`."""

    name: str
    events: tuple[str, ...]
    timeout: dt.timedelta
    message: str


CRASH_RULES = (
    CrashRule(
        "Crash unresponsive runs",
        ("Running", "heartbeat"),
        dt.timedelta(minutes=10),  # by default, Prefect emits a heartbeat every 3 minutes
        "The flow run's heartbeats stopped. Its machine or container was probably lost.",
    ),
    CrashRule(
        "Crash unstarted runs",
        ("Pending", "Submitting", "InfrastructurePending"),
        dt.timedelta(hours=1),  # includes provisioning a node and pulling the image
        "A worker accepted the flow run, but did not start it.",
    ),
)


def create_crash_automations(deployment_name: str, deployment_id: Any) -> None:
    """Create one automation per entry of `CRASH_RULES` for the deployment `deployment_id`.

    Server-side changes to an existing automation are preserved.
    """
    from prefect import get_client
    from prefect.events import ResourceSpecification

    deployment_resource = ResourceSpecification(
        {
            "prefect.resource.id": f"prefect.deployment.{deployment_id}",
            "prefect.resource.role": "deployment",
        }
    )
    with get_client(sync_client=True) as client:
        for rule in CRASH_RULES:
            automation_name = f"{rule.name} of {deployment_name}"
            existing_automations = client.read_automations_by_name(automation_name)
            if not existing_automations:
                client.create_automation(
                    _build_automation(rule, automation_name, deployment_resource)
                )
            for automation in existing_automations:
                # The id differs if the deployment was deleted and created again.
                if getattr(automation.trigger, "match_related", None) != deployment_resource:
                    client.update_automation(
                        automation.id, _build_automation(rule, automation_name, deployment_resource)
                    )


def _build_automation(rule: CrashRule, name: str, deployment: Any) -> Any:
    from prefect.client.schemas.objects import StateType
    from prefect.events import AutomationCore, ChangeFlowRunState, EventTrigger, Posture

    trigger = EventTrigger(
        posture=Posture.Proactive,
        match={"prefect.resource.id": f"{EVENT_PREFIX}*"},
        match_related=deployment,
        for_each={"prefect.resource.id"},
        after={EVENT_PREFIX + event for event in rule.events},
        expect={f"{EVENT_PREFIX}*"},
        within=rule.timeout,
    )
    action = ChangeFlowRunState(
        name=None, state=StateType.CRASHED, message=rule.message, force=False
    )
    return AutomationCore(name=name, trigger=trigger, actions=[action])
