"""A source's `record` is refused on save if it cannot work, with a message that names the member."""

import json

import pytest

from tidings.control.sources.record_template import check_record_template
from tidings.core.errors import RequestError

MESSAGE = {"projectId": "{{value.tenant}}", "type": "order.{{value.status}}", "data": "{{value}}"}
AUDIT = {"organizationId": "{{value.org}}", "operation": "{{value.action}}"}
PAYMENT = {"projectId": 7, "paymentId": "{{key}}", "id": "{{value.id}}", "type": "payment.{{value.state}}"}


def omit_member(record, name):
    return {member: value for member, value in record.items() if member != name}


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        ("messages", MESSAGE),
        ("messages", "{{value}}"),
        ("audit", "{{value.entry}}"),
        ("messages", MESSAGE | {"id": "{{partition}}-{{offset}}", "key": "{{partition}}"}),
        ("messages", MESSAGE | {"id": None, "data": {"all": "{{.}}", "name": "{{headers['a.b']}}"}}),
        ("messages", MESSAGE | {"type": "{{value.a}}{{value.b}}", "data": [1, None]}),
        ("audit", AUDIT | {"uid": "{{headers.id}}", "time": "{{timestamp}}", "details": {"a": "{{key}}"}}),
        ("audit", AUDIT | {"actor": {"type": "user", "uid": "{{key}}"}, "resources": [{"uid": "{{key}}"}]}),
        ("payments", PAYMENT),
        ("payments", "{{value}}"),
        (
            "payments",
            PAYMENT | {"parent": {"paymentId": "{{value.parent}}", "leg": "{{value.leg}}", "legs": 2}},
        ),
    ],
)
def test_a_template_that_can_work_is_accepted(kind, record):
    assert check_record_template(kind, json.dumps(record)) is None


@pytest.mark.parametrize(
    ("kind", "record", "expected_message"),
    [
        ("messages", None, "`record` must be an object"),
        ("messages", [MESSAGE], "`record` must be an object"),
        ("messages", "text {{value}}", "`record` must be an object"),
        ("messages", "{{.}}", "`record` must be an object"),
        ("messages", omit_member(MESSAGE, "type"), "`record.type` is required"),
        ("messages", omit_member(MESSAGE, "data"), "`record.data` is required"),
        ("messages", MESSAGE | {"project_id": "a"}, "`record.project_id` is not a member"),
        ("messages", MESSAGE | {"projectId": None}, "`record.projectId` is not valid"),
        ("messages", MESSAGE | {"projectId": 1.5}, "`record.projectId` is not valid"),
        ("messages", MESSAGE | {"key": {"a": "{{key}}"}}, "`record.key` is not valid"),
        ("messages", MESSAGE | {"type": "{{offset}}"}, "`record.type` is not valid"),
        ("messages", MESSAGE | {"type": "order.*"}, "`record.type` must be"),
        ("messages", MESSAGE | {"type": "tidings.{{key}}"}, "`record.type` begins with `tidings.`"),
        ("messages", MESSAGE | {"id": "fixed"}, "`record.id` is the same for every record"),
        ("messages", MESSAGE | {"id": "{{topic}}"}, "`record.id` is the same for every record"),
        ("messages", MESSAGE | {"data": "{{data.id}}"}, "`record` has the placeholder `{{data.id}}`"),
        ("messages", MESSAGE | {"data": "{{offset.a}}"}, "`offset` has no members"),
        ("messages", MESSAGE | {"data": "{{headers.a.b}}"}, "headers['a.b']"),
        ("messages", MESSAGE | {"data": "{{value | upper}}"}, "`record.data` has an invalid placeholder"),
        ("audit", omit_member(AUDIT, "organizationId"), "needs `organizationId` or `enterpriseId`"),
        ("audit", AUDIT | {"id": "{{key}}"}, "`record.id` is not a member"),
        ("audit", AUDIT | {"uid": 1}, "`record.uid` is the same for every record"),
        ("audit", AUDIT | {"time": "at {{timestamp}}"}, "`record.time` is not valid"),
        ("audit", AUDIT | {"actor": {"type": "robot"}}, "`record.actor.type` is not valid"),
        ("audit", AUDIT | {"resources": [{"id": "{{key}}"}]}, "`record.resources[0].id` is not a member"),
        ("payments", omit_member(PAYMENT, "id"), "`record.id` is required for payments"),
        ("payments", omit_member(PAYMENT, "type"), "needs `type` or `fact`"),
        ("payments", PAYMENT | {"type": "payment.unknown"}, "`record.type` is not valid"),
        ("payments", PAYMENT | {"createdAt": "{{timestamp}}"}, "`record.createdAt` is not valid"),
    ],
)
def test_a_template_that_cannot_work_is_refused(kind, record, expected_message):
    with pytest.raises(RequestError) as raised:
        check_record_template(kind, json.dumps(record))
    assert expected_message in raised.value.message
