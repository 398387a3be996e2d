"""`tidings replay`, and its subcommands `status` and `cancel`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from tidings.cli.options import format_period, reject_group_options, selector_options, yes_option
from tidings.cli.runner import json_option, print_json, run_with_runtime

if TYPE_CHECKING:
    from tidings.control.replay.models import Replay
    from tidings.core.config import Config
    from tidings.runtime import Runtime


def _run_with_config[T](function: Callable[[Runtime, Config], Awaitable[T]]) -> T:
    from tidings.storage.config_cache import load_config

    async def call_function(runtime: Runtime) -> T:
        return await function(runtime, await load_config(runtime.pool, runtime.settings.brand))

    return run_with_runtime(call_function)


def _print_reasons(heading: str, counts: Mapping[str, int]) -> None:
    from tidings.cli.output.console import format_counts, print_line
    from tidings.core.reasons import describe_reason

    if counts:
        print_line(f"{heading}: {format_counts(counts.items())}.", "yellow")
    for reason in counts:
        print_line(f"  {reason}: {describe_reason(reason)}")


def _print_job(job: Replay, as_json: bool) -> None:
    from tidings.cli.output.console import format_counts, print_line

    if as_json:
        return print_json(job)
    if job.job_id:
        print_line(f"Job {job.job_id} is {job.state}, and has queued {job.queued:,} deliveries.", "bold")
    print_line(f"Matched {job.matched:,}: {format_counts(job.by_state.items())}.")
    if job.backfilled:
        print_line(
            f"Of the skipped, {job.backfilled:,} are from before their endpoint existed or subscribed."
        )
    print_line(f"Scope: {job.scope.describe()}.")
    print_line(f"Period: events published {format_period(job.since, job.until)}.")
    _print_reasons("Also selected, but not to be sent", job.withheld)
    if job.outcomes:
        print_line(f"Now: {format_counts(job.outcomes.items())}.")
    _print_reasons("Not sent", job.not_sent or {})
    if job.paused and (job.is_active or not job.job_id):
        print_line("An endpoint is paused. Its deliveries wait until it is resumed.", "yellow")
    if not job.job_id:
        options = f"--since {job.since} --preview-token {job.preview_token} --yes"
        print_line(f"This is a preview. To send exactly these, add: {options}", "dim")
    elif job.state == "running":
        print_line(f"Follow it with: tidings replay status {job.job_id}", "dim")
    return None


@click.group(invoke_without_command=True, subcommand_metavar="[status [JOB] | cancel JOB]")
@selector_options
@click.option(
    "--state",
    default="pending,dead,expired,disabled,skipped",
    show_default=True,
    metavar="STATE,...",
    help="The delivery states to replay. Also accepts cancelled and delivered.",
)
@click.option(
    "--backfill", is_flag=True, help="Also send events from before an endpoint existed or subscribed."
)
@click.option("--rate", type=float, metavar="N", help="Send at most N deliveries per second.")
@click.option("--preview-token", metavar="TOKEN", help="Send only what that preview counted, and only once.")
@click.option("--wait", is_flag=True, help="Wait until each delivery has been attempted.")
@yes_option
@json_option
@click.pass_context
def replay(ctx: click.Context, /, state: str, wait: bool, yes: bool, as_json: bool, **options: Any) -> None:
    """Send unacknowledged deliveries again, with the same ids and bytes.

    If a delivery already has a scheduled retry, that retry is sent early; no duplicate is queued.
    Replays use the endpoint's current URL and secret, have lower priority than live traffic, and get a
    new retry schedule and expiry. A replay runs as a background job in the housekeeper role, so it
    continues after this command exits.

    \b
    Examples:
      tidings replay --project prj_1 --since 6h
      tidings replay --project prj_1 --since 6h --rate 50 --yes --wait
      tidings replay --endpoint ep_1 --since 7d --backfill
    """
    if ctx.invoked_subcommand:
        reject_group_options(ctx)
        return
    import msgspec

    from tidings.cli.output.console import show_progress
    from tidings.control.replay.models import ReplayRequest
    from tidings.control.replay.service import ReplayService
    from tidings.control.replay.status import wait_for_job

    members = {"states": state.replace(",", " ").split(), "previewToken": options.pop("preview_token")}
    try:
        request = msgspec.convert(options | members, ReplayRequest)
    except msgspec.ValidationError as error:
        raise click.UsageError(f"Invalid --state, --rate or --preview-token: {error}.") from None

    async def submit_request(runtime: Runtime, config: Config) -> Replay:
        service = ReplayService(runtime, config, request, on_progress=on_progress)
        return await (service.start_job() if yes else service.create_preview())

    with show_progress() as on_progress:
        job = _run_with_config(submit_request)
    if wait and (job_id := job.job_id):
        click.echo(f"Waiting for job {job_id}. Ctrl-C leaves it running.", err=True)
        with show_progress() as on_progress:
            job = _run_with_config(lambda runtime, config: wait_for_job(runtime, config, job_id, on_progress))
    _print_job(job, as_json)


@replay.command()
@click.argument("job", required=False)
@json_option
def status(job: str | None, as_json: bool) -> None:
    """Show a job's progress, or list the latest jobs.

    \b
    Example:
      tidings replay status 019df243-6c10-7b52-9a41-3f0e8d27c6b5
    """
    from tidings.cli.output.console import print_table
    from tidings.control.replay.status import get_status, list_jobs

    if job:
        _print_job(_run_with_config(lambda runtime, config: get_status(runtime, config, job)), as_json)
    elif as_json:
        print_json(_run_with_config(list_jobs))
    else:
        rows = [
            (
                item.job_id,
                item.created_at,
                item.author and item.author.describe(),
                item.scope.describe(),
                item.state,
                item.matched,
                item.queued,
            )
            for item in _run_with_config(list_jobs).items
        ]
        print_table(["Job", "Started", "By", "Scope", "State", "Matched", "Queued"], rows)


@replay.command()
@click.argument("job")
@json_option
def cancel(job: str, as_json: bool) -> None:
    """Stop a job, and cancel the redeliveries that it has queued.

    A later replay can send the deliveries that this job did not finish. A delivery that was pending before
    the job started is still retried.

    \b
    Example:
      tidings replay cancel 019df243-6c10-7b52-9a41-3f0e8d27c6b5
    """
    from tidings.control.replay.service import cancel_job

    _print_job(_run_with_config(lambda runtime, config: cancel_job(runtime, config, job)), as_json)


COMMANDS = (replay,)
