"""A client of `GET /v1/messages` that follows the cursor."""

from collections import defaultdict

from tests.support.waiting import wait_until


class Poller:
    def __init__(self, api, **query):
        self.items, self.cursor = [], None
        self._api, self._query = api, query

    async def request_page(self, **query):
        """Returns the response whatever its status, and follows the cursor of a 200."""
        query = self._query | query | ({"cursor": self.cursor} if self.cursor else {})
        response = await self._api.call("GET", "/v1/messages", **query)
        if response.status == 200:
            page = response.json
            self.items += page["items"]
            self.cursor = page["nextCursor"]
        return response

    async def read_to_end(self):
        """Returns every item read so far, once a page is empty."""
        while True:
            response = await self.request_page()
            assert response.status == 200, response.body
            if not response.json["items"]:
                return self.items

    async def wait_for_items(self, count):
        async def has_count():
            return len(await self.read_to_end()) >= count

        await wait_until(has_count, interval=0.1)
        return self.items


def assert_keys_in_order(items):
    sequences = defaultdict(list)
    for item in items:
        if "key" in item:
            sequences[item["key"]].append(item["sequence"])
    assert sequences == {key: list(range(1, len(numbers) + 1)) for key, numbers in sequences.items()}
