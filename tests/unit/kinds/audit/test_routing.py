import pytest

from tests.support.factories import NOW, make_endpoint, reduce_to_event
from tidings.core.config import Config, Operation, Organization
from tidings.core.records import RecordOrigin
from tidings.kinds.audit import catalogue
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.kind import MESSAGES

ORG, ENTERPRISE = "organization:org", "enterprise:ent"
BUSINESS_EVENTS = {
    *("release.create", "release.update", "release.delete", "release_platform.production_set"),
    *("patch.create", "patch.notes_update", "patch.promote", "patch.channel_update"),
    *("patch.rollback", "patch.rollforward", "channel.create", "channel.delete"),
}


def build_config(plan, *operations, enterprise="ent"):
    return Config(
        organizations={"org": Organization("org", plan, enterprise)},
        operations={operation.name: operation for operation in operations},
    )


def build_audit_event(operation, log_append_time=NOW, **members):
    record = {"organizationId": "org", "operation": operation} | members
    return reduce_to_event(AUDIT, record, RecordOrigin(0, 0, log_append_time))


def build_enterprise_event(operation):
    return build_audit_event(operation, organizationId=None, enterpriseId="ent")


def build_webhook(types=None, owner=ORG, **fields):
    return make_endpoint(AUDIT, owner, types=types, **fields)


def get_recipients(event, plan="enterprise"):
    """Return the owners whose "all events" webhooks receive `event`."""
    config = build_config(plan)
    for owner in (ORG, ENTERPRISE, "organization:ent", "enterprise:org"):
        config.add_endpoint(
            build_webhook(catalogue.list_available_operations(owner, config), owner, internal_id=owner)
        )
    config.add_endpoint(make_endpoint(MESSAGES, ORG))
    return {
        webhook.internal_id
        for webhook in AUDIT.find_candidate_endpoints(event, config)
        if not AUDIT.get_filter_skip_reason(event, webhook, config)
    }


def test_business_offers_the_release_patch_and_channel_events():
    assert set(catalogue.list_available_operations(ORG, build_config("business"))) == BUSINESS_EVENTS


def test_enterprise_offers_all_of_an_organizations_log_that_is_ever_sent():
    unavailable = catalogue.BUILT_IN_OPERATIONS.keys() - set(
        catalogue.list_available_operations(ORG, build_config("enterprise"))
    )
    assert {name for name in unavailable if not name.startswith("enterprise")} == {"patch.rollout_update"}
    assert "enterprise_domain.add" in unavailable


@pytest.mark.parametrize("config", [build_config("free"), build_config("pro"), Config()])
def test_other_plans_offer_nothing_and_are_sent_nothing(config):
    webhook = build_webhook(["release.create"])
    assert catalogue.list_available_operations(ORG, config) == []
    assert (
        AUDIT.get_filter_skip_reason(build_audit_event("release.create"), webhook, config)
        == "plan_without_webhooks"
    )
    assert (
        AUDIT.get_filter_skip_reason(AUDIT.build_test_event(webhook, config, NOW), webhook, config)
        == "plan_without_webhooks"
    )


@pytest.mark.parametrize(("plan", "owner"), [("business", ORG), ("enterprise", ORG), ("free", ENTERPRISE)])
def test_every_available_operation_is_delivered(plan, owner):
    build = build_audit_event if owner == ORG else build_enterprise_event
    available_operations = catalogue.list_available_operations(owner, build_config(plan))
    assert available_operations
    assert [name for name in available_operations if owner not in get_recipients(build(name), plan)] == []


def test_a_webhook_gets_only_its_subscribed_events():
    webhook, config = build_webhook(["release.create"]), build_config("business")
    assert AUDIT.get_filter_skip_reason(build_audit_event("release.create"), webhook, config) is None
    assert (
        AUDIT.get_filter_skip_reason(build_audit_event("release.delete"), webhook, config) == "not_subscribed"
    )


def test_a_test_event_needs_no_subscription():
    webhook, config = build_webhook(["release.create"]), build_config("business")
    assert AUDIT.get_filter_skip_reason(AUDIT.build_test_event(webhook, config, NOW), webhook, config) is None


def test_an_upgrade_adds_no_events_to_a_saved_webhook():
    webhook = build_webhook(catalogue.list_available_operations(ORG, build_config("business")))
    assert (
        AUDIT.get_filter_skip_reason(build_audit_event("app.create"), webhook, build_config("enterprise"))
        == "not_subscribed"
    )


def test_an_operation_added_later_needs_an_edit_even_after_choosing_all():
    saved = build_webhook(catalogue.list_available_operations(ORG, build_config("business")))
    config = build_config("business", Operation("widget.create", 1, True, False))
    edited = build_webhook(catalogue.list_available_operations(ORG, config))
    assert AUDIT.get_filter_skip_reason(build_audit_event("widget.create"), saved, config) == "not_subscribed"
    assert AUDIT.get_filter_skip_reason(build_audit_event("widget.create"), edited, config) is None


def test_a_business_webhook_with_events_off_its_plan_gets_nothing():
    webhook, config = build_webhook(["release.create", "app.create"]), build_config("business")
    assert catalogue.list_operations_not_on_plan(webhook, config) == ["app.create"]
    assert (
        AUDIT.get_filter_skip_reason(build_audit_event("release.create"), webhook, config)
        == "events_off_plan"
    )
    assert (
        AUDIT.get_filter_skip_reason(AUDIT.build_test_event(webhook, config, NOW), webhook, config)
        == "events_off_plan"
    )
    assert catalogue.list_operations_not_on_plan(webhook, build_config("enterprise")) == []


def test_a_webhook_with_no_event_list_is_still_limited_by_its_plan():
    assert (
        AUDIT.get_filter_skip_reason(
            build_audit_event("app.create"), build_webhook(), build_config("business")
        )
        == "not_on_plan"
    )


def test_an_operator_can_override_a_built_in_operation():
    config = build_config("business", Operation("app.update", 3, True, True))
    assert "app.update" in catalogue.list_available_operations(ORG, config)
    assert "app.update" in catalogue.list_enterprise_scope_operations(config)
    assert "app.update" not in catalogue.list_enterprise_scope_operations(Config())


@pytest.mark.parametrize("name", ["widget.create", "webhook.test"])
def test_an_unknown_operation_is_skipped_with_that_reason(name):
    assert (
        AUDIT.get_filter_skip_reason(
            build_audit_event(name), build_webhook(["app.create"]), build_config("enterprise")
        )
        == "unknown_operation"
    )


@pytest.mark.parametrize(
    "name", ["patch.promote", "patch.channel_update", "patch.rollforward", "patch_approval.cancel"]
)
def test_a_patch_change_is_sent_unless_a_schedule_fired_it(name):
    webhook, config = build_webhook([name]), build_config("enterprise")
    assert AUDIT.get_filter_skip_reason(build_audit_event(name), webhook, config) is None
    assert (
        AUDIT.get_filter_skip_reason(build_audit_event(name, scheduled=True), webhook, config)
        == "scheduled_change"
    )


def test_a_rollout_raised_by_its_schedule_is_never_sent():
    name = "patch.rollout_update"
    assert (
        AUDIT.get_filter_skip_reason(
            build_audit_event(name), build_webhook([name]), build_config("enterprise")
        )
        == "scheduled_change"
    )


def test_other_scheduled_changes_are_sent():
    assert get_recipients(build_audit_event("patch.rollback", scheduled=True)) == {ORG}


@pytest.mark.parametrize(
    "name",
    [
        *("org_member.add", "org_member.role_update", "service_account_key.create"),
        *("app.create", "app.rename", "app.transfer", "app.delete"),
        *("freeze_window.create", "freeze_override.create"),
    ],
)
def test_an_enterprise_receives_its_organizations_access_app_and_freeze_events(name):
    assert get_recipients(build_audit_event(name)) == {ORG, ENTERPRISE}
    assert get_recipients(build_audit_event(name), plan="free") == {ENTERPRISE}


def test_an_enterprise_never_receives_release_patch_or_channel_events():
    for name in (
        name for name in catalogue.BUILT_IN_OPERATIONS if name.startswith(("release", "patch", "channel"))
    ):
        assert ENTERPRISE not in get_recipients(build_audit_event(name))
    assert (
        AUDIT.get_filter_skip_reason(
            build_enterprise_event("patch.create"), build_webhook(owner=ENTERPRISE), Config()
        )
        == "out_of_scope"
    )


def test_an_enterprises_own_changes_reach_none_of_its_organizations():
    assert get_recipients(build_enterprise_event("enterprise_policy.update")) == {ENTERPRISE}


def test_a_change_to_a_webhook_reaches_only_the_same_owner():
    assert get_recipients(build_audit_event("webhook_endpoint.create")) == {ORG}
    assert get_recipients(build_enterprise_event("webhook_endpoint.create")) == {ENTERPRISE}


@pytest.mark.parametrize("current_enterprise", [None, "another"])
def test_an_enterprise_receives_nothing_from_an_organization_that_left(current_enterprise):
    config = build_config("enterprise", enterprise=current_enterprise)
    assert (
        AUDIT.get_filter_skip_reason(
            build_audit_event("org_member.add"), build_webhook(owner=ENTERPRISE), config
        )
        == "out_of_scope"
    )


@pytest.mark.parametrize(
    ("disabled_at", "log_append_time", "time", "reason"),
    [
        (None, 199, 199, "before_enabled"),
        (100, 150, 999, "before_enabled"),
        (100, 300, 100, "while_disabled"),
        (100, 300, 199, "while_disabled"),
        (100, 200, 200, None),
        (100, 300, 99, None),
        (None, 300, 0, None),
    ],
)
def test_events_from_while_a_webhook_was_disabled_are_skipped_but_late_ones_are_not(
    disabled_at, log_append_time, time, reason
):
    webhook = build_webhook(enabled_at=200, disabled_at=disabled_at)
    assert (
        AUDIT.get_timing_skip_reason(build_audit_event("app.create", log_append_time, time=time), webhook)
        == reason
    )


def test_only_408_429_and_5xx_are_retried():
    assert {status for status in range(300, 1000) if AUDIT.is_retryable_status(status)} == {
        408,
        429,
        *range(500, 600),
    }
