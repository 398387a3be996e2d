"""Prints the operator's list of endpoints."""

from tidings.cli.output.console import print_line, print_table
from tidings.control.endpoints.overview import EndpointSummary
from tidings.control.models import Page
from tidings.core.reasons import describe_reason


def print_endpoint_summaries(page: Page[EndpointSummary], state: str | None) -> None:
    if not page.items:
        print_line(f"No endpoint is {state}." if state else "There are no endpoints.")
        return
    print_table(
        ["Endpoint", "Owner", "Kind", "Origin", "State", "Failed attempts", "Failing since", "Last result"],
        [
            (
                endpoint.id,
                endpoint.owner,
                endpoint.kind,
                endpoint.origin,
                ", ".join(filter(None, (endpoint.state, endpoint.disabled_reason))),
                endpoint.consecutive_failed_attempts,
                endpoint.failing_since,
                endpoint.last_status or endpoint.last_error,
            )
            for endpoint in page.items
        ],
    )
    for reason in sorted({endpoint.disabled_reason for endpoint in page.items if endpoint.disabled_reason}):
        print_line(f"{reason}: {describe_reason(reason)}")
    if page.next_cursor:
        print_line(f"For more endpoints, add --cursor {page.next_cursor}", "dim")
