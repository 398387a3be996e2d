"""An HTTP client for the dashboard that keeps cookies, follows redirects and submits forms."""

from dataclasses import dataclass, field
from html.parser import HTMLParser

import aiohttp
from yarl import URL


async def create_sign_in_link(engine, user_id=None, **members):
    """Return a one-time sign-in link for `user_id`, or for the operator if it is None."""
    if user_id is None:
        return (await engine.operator.post("/admin/v1/operator-sign-ins"))["url"]
    return (await engine.operator.post("/admin/v1/sign-ins", {"userId": user_id, **members}))["url"]


def get_section_path(tenant, kind):
    if kind == "audit":
        return f"/dashboard/organizations/{tenant.organization}/audit"
    return f"/dashboard/projects/{tenant.project}/{kind}"


@dataclass
class HtmlPage(HTMLParser):
    response: aiohttp.ClientResponse
    html: str
    text: str = ""
    tags: list = field(default_factory=list)  # (name, attributes) pairs

    def __post_init__(self):
        super().__init__()
        self.status = self.response.status
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    @property
    def hidden_fields(self):
        return {tag["name"]: tag["value"] for tag in self.find_all("input") if tag.get("type") == "hidden"}

    @property
    def delivery_ids(self):
        return [link["href"].rpartition("/")[2] for link in self.find_all("a") if link.get("class") == "row"]

    @property
    def next_page_url(self):
        return next((link["href"] for link in self.find_all("a") if "cursor=" in link["href"]), None)


class DashboardClient:
    def __init__(self, engine):
        self.base = engine.operator.base_url
        self.http = aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True))

    async def request(self, method, path, **options):
        url = URL(path if path.startswith("http") else self.base + path, encoded=True)
        async with self.http.request(method, url, **options) as response:
            return HtmlPage(response, await response.text())

    async def get(self, path, **query):
        return await self.request("GET", path, params=query or None)

    async def submit(self, path, **fields):
        """Get the form at `path`, and post its hidden inputs together with `fields`."""
        return await self.request("POST", path, data=(await self.get(path)).hidden_fields | fields)
