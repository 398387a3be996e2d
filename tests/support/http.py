"""An API client that authenticates with one bearer token."""

import json
from dataclasses import dataclass


@dataclass
class ApiResponse:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body) if self.body else None

    @property
    def status_and_code(self):
        return self.status, self.json.get("error", {}).get("code") if self.body else None


@dataclass
class ApiClient:
    """`call` returns the response whatever its status. The other methods assert success and return JSON."""

    session: object
    base_url: str
    token: str

    async def call(self, method, path, body=None, *, headers=None, **query):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        async with self.session.request(
            method, self.base_url + path, data=data, headers=headers, params=query
        ) as response:
            return ApiResponse(response.status, response.headers, await response.read())

    async def request_json(self, method, path, body=None, **options):
        response = await self.call(method, path, body, **options)
        assert response.status < 300, f"{method} {path}: {response.status} {response.body}"
        return response.json

    async def get(self, path, **options):
        return await self.request_json("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.request_json("POST", path, {} if body is None else body, **options)

    async def put(self, path, body, **options):
        return await self.request_json("PUT", path, body, **options)

    async def patch(self, path, body, **options):
        return await self.request_json("PATCH", path, body, **options)

    async def delete(self, path, **options):
        return await self.request_json("DELETE", path, **options)
