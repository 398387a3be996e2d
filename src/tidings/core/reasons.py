"""User-facing explanations of reason codes, shared by API errors, the CLI and the dashboard."""

# Each text states the cause. If the user can fix the cause, a second sentence says how.
REASON_TEXTS = {
    # A record was dropped as a duplicate.
    "repeated_forward": "The record is an exact copy of a record that the sequencer had forwarded.",
    "repeated_id": "An earlier record had this id. To publish a different record, give it a new id.",
    # The operator retracted events.
    "retraction": "The operator retracted events with `tidings cancel --retract`.",
    "retraction_outdated": "The payment changed before this step of a retraction, which was planned again.",
    "retraction_in_progress": (
        "All of the payment's events were being retracted. Publish the record again once that has finished."
    ),
    # A payment's record yielded no event.
    "nothing_to_report": "The fact changes nothing that receivers are told about.",
    "already_minted": "The relay failed only because another relay had already minted.",
    "repeated_type": "The payment's latest event already has this type.",
    "repeated_authorization": "The renewal of this authorization has already been announced.",
    "receipts_missing": "A receipt is not verified. Publish the fact again once both receipts are verified.",
    "approval_uncertain": (
        "An uncertain approval holds the payment under review. Publish its next saved action or its outcome."
    ),
    "payment_closed": "The payment was closed with proof, so it no longer requires attention.",
    "payment_ended": (
        "The payment had already ended. If the event that ended it was wrong, use `tidings cancel --retract`."
    ),
    "derived_from_transfers": (
        "A parent payment gets this event only from its transfers. Publish the record for a transfer."
    ),
    # An event has no delivery.
    "no_endpoint_in_scope": "No endpoint was in scope for this event. Add an endpoint to get later events.",
    "awaiting_fanout": (
        "The fan-out has not processed the event, or history is not yet up to date. Check again shortly."
    ),
    # A delivery is pending.
    "paused": "The endpoint is paused. Resume it to send the waiting deliveries.",
    "paused_by_operator": "The operator has paused deliveries to this endpoint. Ask the operator to resume.",
    "credentials_lost": (
        "A database restore reverted the endpoint's secret or URL. Rotate the secret, or save the URL again."
    ),
    "queued": "The delivery is queued, or its request is in flight.",
    "blocked": "An earlier delivery of this key is pending. Fix the receiver, or cancel that delivery.",
    "rate_limited": "The endpoint's rate limit delays the delivery. Raise the limit to send it sooner.",
    "retry_scheduled": "The last attempt failed, and a retry is scheduled. Check the receiver.",
    # A delivery is pending, or was skipped.
    "awaiting_activation": (
        "The endpoint's origin is not approved, or was awaiting activation at the time. Ask the operator to"
        " approve the origin."
    ),
    # A delivery ended without success.
    "attempts_exhausted": (
        "Every attempt failed, and no more are scheduled. Fix the receiver, then send the delivery again."
    ),
    "not_retried": (
        "The attempt failed in a way that isn't retried. Fix the receiver, then send the delivery again."
    ),
    "lost_from_log": (
        "A fault on our side (in Kafka) lost the delivery, or the record of its result. Send it again."
    ),
    "invalid_event": "No request could be built from the event. Ask the operator to check the sender's log.",
    "template_output_too_large": (
        "The template's output for this event is larger than 512 KiB. Shorten the template, then send again."
    ),
    "too_old": "The delivery expired before an attempt succeeded. A replay sends it again.",
    "endpoint_disabled": "The endpoint was disabled. Turn it on, then send again.",
    "endpoint_deleted": "The endpoint was deleted. Add an endpoint to get later events.",
    "cancelled_by_operator": "The operator cancelled the delivery. Only the operator can send it again.",
    "cancelled_by_tenant": "The delivery was cancelled through the API or the dashboard.",
    # A replay did not send a delivery that it had matched.
    "replay_cancelled": "The replay was cancelled. Another replay sends it.",
    "no_longer_selected": "The event was erased, or the endpoint no longer subscribes to it.",
    # A delivery was skipped.
    "created_before_endpoint": "The event is older than the endpoint. A replay sends it.",
    "before_enabled": "The event happened before the endpoint was enabled. A replay sends it.",
    "while_disabled": "The event happened while the endpoint was disabled. A replay sends it.",
    "filtered_out": "The event doesn't match the endpoint's filter. Edit the filter, then backfill.",
    "filter_limit_exceeded": (
        "The endpoint's filter needs too many steps for this event. Simplify the filter, then send again."
    ),
    "not_subscribed": (
        "The endpoint doesn't subscribe to this event type. Edit the endpoint to add the type."
    ),
    "about_itself": (
        "An endpoint isn't sent operational events about itself. Subscribe another endpoint to them."
    ),
    "scheduled_change": "Changes made by a schedule are logged, but not sent. Read them in the audit log.",
    "unknown_operation": "This operation isn't in the audit catalogue. Ask the operator to add it.",
    "out_of_scope": (
        "The event isn't in this webhook's audit log. Add a webhook to the organization that it belongs to."
    ),
    "not_on_plan": "This event isn't on your plan. Upgrade to the Enterprise plan to get it.",
    "events_off_plan": "Some of the webhook's events aren't on your plan. Edit the webhook to remove them.",
    "plan_without_webhooks": (
        "Your plan doesn't include webhooks. Upgrade to the Business or Enterprise plan."
    ),
    # Failures disabled an endpoint.
    "gone": "The receiver responded 410 Gone. Correct the URL or the receiver, then re-enable the endpoint.",
    "failing_too_long": "Every attempt failed for five days. Fix the receiver, then re-enable the endpoint.",
    "too_many_dead_deliveries": (
        "25 deliveries in a row failed. Fix the receiver, then re-enable the webhook."
    ),
}


def describe_reason(code: str) -> str:
    """Return the explanation of `code`. If REASON_TEXTS has none, return `code` formatted as a sentence."""
    return REASON_TEXTS.get(code) or f"{code.replace('_', ' ').capitalize()}."
