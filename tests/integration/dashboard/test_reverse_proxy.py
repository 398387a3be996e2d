"""The dashboard at an `https` TIDINGS_PUBLIC_URL with a path prefix, behind nginx."""

import asyncio
import getpass
import grp
import os
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
from yarl import URL

from tests.deploy.tools import get_tool_path
from tests.support.dashboard import create_sign_in_link
from tests.support.history import seed_history
from tests.support.waiting import wait_until
from tidings.local.ports import find_free_port

pytestmark = pytest.mark.slow

NGINX_CONFIG = """
user {user} {group};
daemon off;
master_process off;
pid {directory}/nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_paths}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {certificate};
        ssl_certificate_key {certificate};
        location /hooks/ {{ proxy_pass http://{upstream}/; }}
        location / {{ return 421; }}
    }}
}}
"""


@asynccontextmanager
async def run_nginx(directory, port, upstream, certificate):
    temporary_paths = " ".join(
        f"{name}_temp_path {directory};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config_file = directory / "nginx.conf"
    config_file.write_text(
        NGINX_CONFIG.format(
            user=getpass.getuser(),
            group=grp.getgrgid(os.getgid()).gr_name,
            directory=directory,
            port=port,
            upstream=upstream,
            certificate=certificate,
            temporary_paths=temporary_paths,
        )
    )
    process = await asyncio.create_subprocess_exec(get_tool_path("nginx"), "-c", config_file, "-e", "stderr")

    async def is_listening():
        assert process.returncode is None
        with suppress(OSError):
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
            return True

    try:
        await wait_until(is_listening)
        yield
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def test_every_link_asset_form_and_redirect_stays_under_the_prefix(
    new_engine, new_client, receiver, tmp_path
):
    port = find_free_port()
    root = f"https://localhost:{port}/hooks/dashboard"
    engine = await new_engine(partitions=1, public_url=f"https://localhost:{port}/hooks")
    await engine.start("api")
    tenant, client = await engine.create_tenant(), await new_client(engine=engine)
    webhook = await tenant.create_payment_webhook(receiver.create_endpoint())
    await tenant.create_audit_webhook(receiver.create_endpoint())
    await seed_history(engine.db, webhook["id"], 3)
    tls = ssl.create_default_context(cafile=receiver.ca.ca_file)

    async def request(method, url, **options):
        assert str(url).startswith(root)
        page = await client.request(method, str(url), ssl=tls, **options)
        assert all(str(response.url).startswith(root) for response in (*page.response.history, page.response))
        return page

    async def submit(url, /, **fields):
        return await request("POST", url, data=(await request("GET", url)).hidden_fields | fields)

    async with run_nginx(tmp_path, port, engine.settings.listen, receiver.ca.issue_certificate()):
        home = await request("GET", await create_sign_in_link(engine))
        [cookie] = home.response.history[0].cookies.values()
        assert (home.status, cookie["secure"], cookie["path"]) == (200, True, "/hooks/dashboard")
        form_url = f"{root}/projects/{tenant.project}/messages/new"
        assert "Signing secret" in (await submit(form_url, url=receiver.create_endpoint().url)).text
        [endpoint] = (await tenant.key.get("/v1/endpoints"))["endpoints"]
        edit_url = form_url.replace("/new", f"/endpoints/{endpoint['id']}/edit")
        assert "Changes saved." in (await submit(edit_url, url=endpoint["url"])).text

        visited_urls, unvisited_urls = set(), {URL(f"{root}/workspaces").update_query(q=tenant.project)}
        while unvisited_urls:
            visited_urls.add(url := unvisited_urls.pop())
            page = await request("GET", url)
            assert page.status == 200, url
            assert all(
                form.get("action", "/hooks/dashboard/").startswith("/hooks/dashboard/")
                for form in page.find_all("form")
            )
            targets = [tag.get("href") or tag.get("src") for _, tag in page.tags]
            linked_urls = {
                url.join(URL(target, encoded=True)).with_fragment(None) for target in targets if target
            }
            # The unfiltered workspace list would add the pages of every other tenant.
            unvisited_urls |= linked_urls - visited_urls - {URL(f"{root}/workspaces")}
        assert {"style.css", "script.js", "deliveries", "rotate", "trace"} <= {
            url.name for url in visited_urls
        }

        assert (await request("POST", f"{root}/sign-out", data=home.hidden_fields)).status == 401
        assert (await request("GET", f"{root}/operator")).status == 401
