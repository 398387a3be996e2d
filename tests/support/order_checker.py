"""Checks the requests of an ordered endpoint. It uses none of the engine's code."""

from collections import Counter


def get_items(request):
    """Return the event bodies of a request, which may be a batch."""
    return request.json if isinstance(request.json, list) else [request.json]


def get_position(body):
    """Return the key and the sequence number of a message's or a payment event's body."""
    if "sequence" in body:
        return body["key"], body["sequence"]
    return body["data"]["paymentId"], body["version"]


class OrderChecker:
    """Records each event that arrives before the receiver has acknowledged the previous event of its key."""

    def __init__(self):
        self.acknowledged = Counter()  # key -> the end of its acknowledged prefix
        self.violations = []  # (key, sequence number, the sequence number that was still owed)

    @property
    def acknowledged_count(self):
        return self.acknowledged.total()

    def record_request(self, positions, is_acknowledged):
        """`positions` has the (key, sequence number) of each event, in the order of the request's body."""
        prefix_ends = {}
        for key, sequence in positions:
            prefix_end = prefix_ends.get(key, self.acknowledged[key])
            if sequence > prefix_end + 1:
                self.violations.append((key, sequence, prefix_end + 1))
            prefix_ends[key] = prefix_end + (sequence == prefix_end + 1)
        if is_acknowledged:
            for key, prefix_end in prefix_ends.items():
                self.acknowledged[key] = prefix_end

    def wrap_response(self, get_response=lambda request: 200):
        """Return a `MockEndpoint` response that records each request, and then responds as `get_response`."""

        def respond(request):
            response = get_response(request)
            self.record_request(map(get_position, get_items(request)), response == 200)
            return response

        return respond
