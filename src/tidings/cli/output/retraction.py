"""Prints the result of `tidings cancel --retract`."""

from tidings.cli.output.console import print_line, print_table
from tidings.control.cancellation.retraction_result import RetractionResult


def print_retraction(result: RetractionResult, *, is_preview: bool) -> None:
    dependent = (
        f", and {result.dependent_events:,} more that depend on them" if result.dependent_events else ""
    )
    print_line(
        f"{'Would retract' if is_preview else 'Retracted'} {result.events:,} events{dependent}."
        f" Their record ids {'could then' if is_preview else 'can'} be published again."
    )
    if result.payments:
        released_count = sum(payment.released for payment in result.payments)
        print_line(
            f"Payments that return to an earlier state: {len(result.payments):,}."
            f" With no event left: {released_count:,}."
        )
    if result.suppressed:
        print_line("These records were suppressed meanwhile. Publish again those that were right:", "yellow")
        print_table(
            ["Time", "Project", "Payment", "Record id", "Partition:offset", "Reason"],
            [
                (r.at, r.project_id, r.payment_id, r.id, f"{r.partition}:{r.offset}", r.reason)
                for r in result.suppressed
            ],
        )
    for payment in result.unresolved:
        print_line(
            f"Transfer {payment.payment_id} of project {payment.project_id} keeps its state: Kafka no longer"
            " has the record that names its parent.",
            "yellow",
        )
